/* Ranks: 2 */
#include <unistd.h>

#include "check.h"

enum { COUNT = 100000 };
static int data[COUNT], never;

int main(void) {
    MPI_Request request;
    start(MPI_THREAD_SINGLE);
    /* These two never match, and must not keep the ranks from finalizing. */
    MPI_Irecv(&never, 1, MPI_INT, 1 - rank, 1, WORLD, &request);
    MPI_Request_free(&request);
    if (rank == 1) {
        MPI_Irecv(data, COUNT, MPI_INT, 0, 0, WORLD, &request);
        MPI_Request_free(&request);
    }
    MPI_Barrier(WORLD);
    if (rank == 0) {
        data[COUNT - 1] = 7;
        usleep(100000);
        MPI_Send(data, COUNT, MPI_INT, 1, 0, WORLD);
    }
    MPI_Finalize();
    CHECK(data[COUNT - 1] == 7);
    return 0;
}
