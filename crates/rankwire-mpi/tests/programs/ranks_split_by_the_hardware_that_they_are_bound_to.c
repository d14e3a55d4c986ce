/* Ranks: 4 */
#define _GNU_SOURCE
#include <sched.h>

#include "check.h"

/* The size of the part that a split gives this rank, or 0. */
static int split(int kind, MPI_Info info) {
    MPI_Comm part;
    int count = 0;
    MPI_Comm_split_type(WORLD, kind, 0, info, &part);
    if (part != MPI_COMM_NULL) MPI_Comm_size(part, &count);
    return count;
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    /* Ranks 0 and 1 take the lowest CPU that they may use, and the others the highest. */
    cpu_set_t set;
    int cpu = -1, cpus[4], sharing = 0, flag, len = 64;
    sched_getaffinity(0, sizeof set, &set);
    for (int at = 0; at < CPU_SETSIZE; at++)
        if (CPU_ISSET(at, &set) && (cpu < 0 || rank >= 2)) cpu = at;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    CHECK(sched_setaffinity(0, sizeof set, &set) == 0);
    MPI_Allgather(&cpu, 1, MPI_INT, cpus, 1, MPI_INT, WORLD);
    for (int at = 0; at < 4; at++) sharing += cpus[at] == cpu;

    MPI_Info info;
    char value[64];
    MPI_Get_hw_resource_info(&info);
    MPI_Info_get_string(info, "hwloc://PU", &len, value, &flag);
    CHECK(flag && !strcmp(value, "true"));

    const char *key = "mpi_hw_resource_type";
    MPI_Info_set(info, key, "hwloc://PU");
    CHECK(split(MPI_COMM_TYPE_HW_GUIDED, info) == sharing);
    MPI_Info_set(info, key, "mpi_shared_memory");
    CHECK(split(rank ? MPI_COMM_TYPE_HW_GUIDED : MPI_UNDEFINED, info) == (rank ? 3 : 0));
    MPI_Info_set(info, key, "no such part");
    CHECK(split(MPI_COMM_TYPE_HW_GUIDED, info) == 0);

    int count = split(MPI_COMM_TYPE_HW_UNGUIDED, info);
    CHECK(sharing == 4 ? count == 0 : count >= sharing && count < 4);
    CHECK(count == 0 || split(MPI_COMM_TYPE_HW_GUIDED, info) == count);

    MPI_Info_set(info, "mpi_pset_name", "mpi://SELF");
    CHECK(split(MPI_COMM_TYPE_RESOURCE_GUIDED, info) == 1);
    return MPI_Finalize();
}
