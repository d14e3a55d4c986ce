/* Loads Level Zero only after a message has been sent, and then sends device memory. */
#pragma GCC diagnostic ignored "-Wreturn-type"
#define main main_of_any_memory
#include "any_memory.c"
#undef main

int main(void) {
    start(MPI_THREAD_SINGLE);
    int own = rank + 1, other = 0;
    MPI_Sendrecv(&own, 1, MPI_INT, !rank, 0, &other, 1, MPI_INT, !rank, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(!dlopen("libze_loader.so.1", RTLD_NOW | RTLD_NOLOAD));

    open_gpu();
    int *on_device = allocate(DEVICE, sizeof(int)), arrived = 0;
    copy(on_device, &own, 1);
    MPI_Sendrecv_replace(on_device, 1, MPI_INT, !rank, 0, !rank, 0, WORLD, MPI_STATUS_IGNORE);
    copy(&arrived, on_device, 1);
    CHECK(arrived == other && other == 2 - rank);
    return MPI_Finalize();
}
