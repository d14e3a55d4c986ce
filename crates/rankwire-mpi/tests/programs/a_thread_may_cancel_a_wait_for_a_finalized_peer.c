#include <pthread.h>

#include "finalized_peer.h"

static pthread_barrier_t has_called;

static void *cancel_later(void *request) {
    int flag;
    MPI_Iprobe(GONE, 1, WORLD, &flag, MPI_STATUS_IGNORE);
    pthread_barrier_wait(&has_called);
    usleep(50000);
    MPI_Cancel(request);
    return NULL;
}

int main(void) {
    play(MPI_THREAD_MULTIPLE);
    if (rank == 0) {
        MPI_Request request, copy;
        MPI_Status status;
        pthread_t thread;
        int flag;
        MPI_Irecv(&spare, 1, MPI_INT, GONE, 1, WORLD, &request);
        copy = request;
        pthread_barrier_init(&has_called, NULL, 2);
        pthread_create(&thread, NULL, cancel_later, &copy);
        pthread_barrier_wait(&has_called);
        OK(MPI_Wait(&request, &status));
        pthread_join(thread, NULL);
        MPI_Test_cancelled(&status, &flag);
        CHECK(flag);
    }
    return MPI_Finalize();
}
