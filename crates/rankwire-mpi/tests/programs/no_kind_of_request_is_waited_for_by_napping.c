/* Ranks: 2 */
/* A wait must sleep on the transports, which wake it. So the library's timed naps are counted. */
#include <errno.h>
#include <pthread.h>
#include <sys/select.h>
#include <time.h>

#include "check.h"

enum { MESSAGES = 2000, LEN = 1024, LONGEST_LOCK_NAP = 50000 };
static char message[LEN];
static __thread int naps;

int nanosleep(const struct timespec *time, struct timespec *left) {
    naps += time->tv_sec > 0 || time->tv_nsec > LONGEST_LOCK_NAP;
    return pselect(0, NULL, NULL, NULL, time, NULL);
}

int clock_nanosleep(clockid_t clock, int flags, const struct timespec *time, struct timespec *left) {
    CHECK(flags == 0);
    return nanosleep(time, left) ? errno : 0;
}

static void dawdle(void) { pselect(0, NULL, NULL, NULL, &(struct timespec){0, 50000000}, NULL); }

static void *complete_later(void *request) {
    dawdle();
    MPI_Grequest_complete(*(MPI_Request *)request);
    return NULL;
}

static void buffered(int by_request) {
    MPI_Request request;
    void *address;
    int len;
    MPI_Barrier(WORLD);
    if (rank == 1) {
        dawdle();
        for (int i = 0; i < MESSAGES; i++) {
            MPI_Recv(message, LEN, MPI_CHAR, 0, 0, WORLD, MPI_STATUS_IGNORE);
            CHECK(message[LEN - 1] == (char)i);
        }
        return;
    }
    MPI_Buffer_attach(MPI_BUFFER_AUTOMATIC, 0);
    for (int i = 0; i < MESSAGES; i++) {
        message[LEN - 1] = (char)i;
        MPI_Bsend(message, LEN, MPI_CHAR, 1, 0, WORLD);
    }
    if (by_request) {
        MPI_Buffer_iflush(&request);
        MPI_Waitany(1, &request, &len, MPI_STATUS_IGNORE);
    }
    MPI_Buffer_detach(&address, &len);
}

static void mixed(void) {
    MPI_Request requests[4], generalized;
    MPI_Comm twin;
    pthread_t thread;
    int heard = -1, indices[4], ended = 0;
    if (rank == 1) dawdle();
    MPI_Isendrecv(&rank, 1, MPI_INT, next, 1, &heard, 1, MPI_INT, next, 1, WORLD, requests);
    MPI_Comm_idup(WORLD, &twin, requests + 1);
    MPI_Ibarrier(WORLD, requests + 2);
    MPI_Grequest_start(NULL, NULL, NULL, NULL, &generalized);
    requests[3] = generalized;
    for (int count; ended < 3; ended += count)
        MPI_Waitsome(4, requests, &count, indices, MPI_STATUSES_IGNORE);
    CHECK(ended == 3 && heard == next && requests[3] == generalized);
    pthread_create(&thread, NULL, complete_later, &generalized);
    MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
    pthread_join(thread, NULL);
    CHECK(requests[3] == MPI_REQUEST_NULL);
    MPI_Comm_free(&twin);
}

int main(void) {
    start(MPI_THREAD_MULTIPLE);
    naps = 0;
    buffered(0);
    CHECK(naps == 0);
    buffered(1);
    CHECK(naps == 0);
    mixed();
    CHECK(naps == 0);
    return MPI_Finalize();
}
