/* Gives device.f90 memory on a Level Zero device. */
#define main main_of_any_memory
#include "../programs/driven/any_memory.c"

/* The loader is there before MPI_Init, as it is when a program links it. */
__attribute__((constructor)) static void load(void) { open_gpu(); }

int *device_integers(int count) {
    return allocate(DEVICE, count * sizeof(int));
}
