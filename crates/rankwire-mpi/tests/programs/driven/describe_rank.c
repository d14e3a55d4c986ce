/* Prints its rank, its MPI_APPNUM, and the kinds of memory that the library takes. */
#include "../check.h"

int main(void) {
    start(MPI_THREAD_SINGLE);
    char kinds[MPI_MAX_INFO_VAL];
    int *program, is_set, room = sizeof kinds;
    MPI_Info info;
    MPI_Comm_get_attr(WORLD, MPI_APPNUM, &program, &is_set);
    int number = is_set ? *program : -1;
    MPI_Comm_get_info(WORLD, &info);
    MPI_Info_get_string(info, "mpi_memory_alloc_kinds", &room, kinds, &is_set);
    printf("%d %d %s\n", rank, number, is_set ? kinds : "unset");
    return MPI_Finalize();
}
