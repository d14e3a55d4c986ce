/* Ranks: 3 */
#include <unistd.h>

#include "check.h"

/* More small messages than a peer's credit pays for. */
enum { COUNT = 100000, SMALL = 1000, MANY = 3000 };
enum { NEVER, LARGE, WILD, SYNCHRONOUS, BURST, UNWANTED };
static int large[COUNT], wild[COUNT], burst[MANY][SMALL], synchronous, never[2];

static void receive_and_free(int *data, int count, int source, int tag) {
    MPI_Request request;
    MPI_Irecv(data, count, MPI_INT, source, tag, WORLD, &request);
    MPI_Request_free(&request);
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    /* These never match, and must not keep the ranks from finalizing. */
    receive_and_free(never, 1, next, NEVER);
    receive_and_free(never + 1, 1, MPI_ANY_SOURCE, NEVER);
    if (rank == 1) {
        receive_and_free(large, COUNT, 0, LARGE);
        receive_and_free(wild, COUNT, MPI_ANY_SOURCE, WILD);
        receive_and_free(&synchronous, 1, 0, SYNCHRONOUS);
        for (int i = 0; i < MANY; i++) receive_and_free(burst[i], SMALL, 0, BURST);
    } else {
        /* This fails once rank 1 is in MPI_Finalize, so all that follows comes later. */
        CHECK(MPI_Recv(never, 1, MPI_INT, 1, UNWANTED, WORLD, MPI_STATUS_IGNORE) != MPI_SUCCESS);
        large[COUNT - 1] = wild[COUNT - 1] = synchronous = 7;
    }
    if (rank == 0) {
        CHECK(MPI_Send(large, COUNT, MPI_INT, 1, UNWANTED, WORLD) != MPI_SUCCESS);
        CHECK(MPI_Send(large, COUNT, MPI_INT, 1, LARGE, WORLD) == MPI_SUCCESS);
        CHECK(MPI_Ssend(&synchronous, 1, MPI_INT, 1, SYNCHRONOUS, WORLD) == MPI_SUCCESS);
        for (int i = 0; i < MANY; i++) {
            burst[i][SMALL - 1] = i + 1;
            CHECK(MPI_Send(burst[i], SMALL, MPI_INT, 1, BURST, WORLD) == MPI_SUCCESS);
        }
    } else if (rank == 2) {
        usleep(100000);
        CHECK(MPI_Send(wild, COUNT, MPI_INT, 1, WILD, WORLD) == MPI_SUCCESS);
    }
    MPI_Finalize();
    if (rank == 1) {
        CHECK(large[COUNT - 1] == 7 && wild[COUNT - 1] == 7 && synchronous == 7);
        for (int i = 0; i < MANY; i++) CHECK(burst[i][SMALL - 1] == i + 1);
    }
    return 0;
}
