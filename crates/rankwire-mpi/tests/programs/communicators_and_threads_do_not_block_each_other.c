#include <pthread.h>
#include <unistd.h>

#include "check.h"

static void *cancel_later(void *request) {
    usleep(50000);
    MPI_Cancel(request);
    return NULL;
}

int main(void) {
    start(MPI_THREAD_MULTIPLE);
    MPI_Comm twin, pair;
    MPI_Request request;
    MPI_Status status;
    int got = -1, flag;

    /* Rank 1 joins only after rank 0 has come back from its call. */
    if (rank == 1) MPI_Recv(&got, 1, MPI_INT, 0, 0, WORLD, &status);
    MPI_Comm_idup(WORLD, &twin, &request);
    if (rank == 0) MPI_Send(&rank, 1, MPI_INT, 1, 0, WORLD);
    MPI_Wait(&request, &status);

    /* This receive must catch nothing of what follows. */
    MPI_Irecv(&got, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &request);
    MPI_Barrier(twin);
    int other, members[] = {2, 0};
    MPI_Sendrecv(&rank, 1, MPI_INT, next, 0, &other, 1, MPI_INT, previous, 0, twin, &status);
    CHECK(other == previous);
    if (rank != 1) {
        MPI_Group all, two;
        MPI_Comm_group(WORLD, &all);
        MPI_Group_incl(all, 2, members, &two);
        MPI_Comm_create_group(WORLD, two, 9, &pair);
        other = rank;
        MPI_Bcast(&other, 1, MPI_INT, 0, pair);
        CHECK(other == 2);
    }

    pthread_t thread;
    MPI_Request copy = request;
    pthread_create(&thread, NULL, cancel_later, &copy);
    MPI_Wait(&request, &status);
    pthread_join(thread, NULL);
    MPI_Test_cancelled(&status, &flag);
    CHECK(flag);
    MPI_Barrier(twin);
    return MPI_Finalize();
}
