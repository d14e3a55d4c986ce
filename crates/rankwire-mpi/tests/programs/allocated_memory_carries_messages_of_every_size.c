/* Ranks: 2 3 */
#include "check.h"

static int *allocate(int count, int value) {
    int *memory;
    MPI_Alloc_mem(count * sizeof(int), MPI_INFO_NULL, &memory);
    for (int i = 0; i < count; i++) memory[i] = value + i;
    return memory;
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    /* Each round frees its memory, which peers may still have mapped. */
    for (int round = 0; round < 3; round++) {
        for (int count = 0; count < 1 << 20; count = 3 * count + 1) {
            int *out = allocate(count, round + rank), *in = allocate(count, -1);
            MPI_Sendrecv(out, count, MPI_INT, next, 0, in, count, MPI_INT, previous, 0, WORLD,
                         MPI_STATUS_IGNORE);
            for (int i = 0; i < count; i++) CHECK(in[i] == round + previous + i);
            MPI_Allreduce(out, in, count, MPI_INT, MPI_MAX, WORLD);
            for (int i = 0; i < count; i++) CHECK(in[i] == round + size - 1 + i);
            MPI_Free_mem(out);
            MPI_Free_mem(in);
        }
    }

    /* A send of up to 32 KiB ends without its receive, though a single copy would be faster. */
    int count = 4096, *data = allocate(count, rank);
    MPI_Send(data, count, MPI_INT, next, 1, WORLD);
    memset(data, 0, count * sizeof(int));
    MPI_Barrier(WORLD);
    MPI_Recv(data, count, MPI_INT, previous, 1, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < count; i++) CHECK(data[i] == previous + i);
    MPI_Free_mem(data);
    MPI_Finalize();
}
