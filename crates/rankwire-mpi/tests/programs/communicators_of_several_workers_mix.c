/* Ranks: 2 3 */
/* Communicators of a threaded program lie on workers of their own, which no call may notice. */
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "check.h"

enum { COMMS = 5, ROUNDS = 300, LARGE = 1 << 18 };
static MPI_Comm comms[COMMS];
static atomic_int is_in_function, has_exchanged;

static void *exchange_and_sum(void *comm) {
    for (int round = 0; round < ROUNDS; round++) {
        int heard = -1, sum = 0;
        MPI_Request requests[2];
        MPI_Irecv(&heard, 1, MPI_INT, previous, 0, *(MPI_Comm *)comm, requests);
        MPI_Isend(&round, 1, MPI_INT, next, 0, *(MPI_Comm *)comm, requests + 1);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        MPI_Allreduce(&heard, &sum, 1, MPI_INT, MPI_SUM, *(MPI_Comm *)comm);
        CHECK(sum == round * size);
    }
    return NULL;
}

static void threads_use_one_each(void) {
    pthread_t threads[COMMS];
    for (int i = 0; i < COMMS; i++) pthread_create(threads + i, NULL, exchange_and_sum, comms + i);
    for (int i = 0; i < COMMS; i++) pthread_join(threads[i], NULL);
}

/* Each of the calls that end requests gets a receive and a barrier of every communicator. */
static void one_array_holds_requests_of_all(void) {
    for (int call = 0; call < 5; call++) {
        MPI_Request requests[2 * COMMS];
        int heard[COMMS], indices[2 * COMMS], ended = 0, count, flag;
        for (int i = 0; i < COMMS; i++) {
            MPI_Irecv(heard + i, 1, MPI_INT, previous, 0, comms[i], requests + i);
            MPI_Ibarrier(comms[i], requests + COMMS + i);
            CHECK(MPI_Request_fromint(MPI_Request_toint(requests[i])) == requests[i]);
        }
        for (int i = COMMS; i--;) MPI_Ssend(&i, 1, MPI_INT, next, 0, comms[i]);
        while (ended < 2 * COMMS) {
            if (call == 0) MPI_Waitany(2 * COMMS, requests, indices, MPI_STATUS_IGNORE), count = 1;
            if (call == 1) MPI_Testany(2 * COMMS, requests, indices, &count, MPI_STATUS_IGNORE);
            if (call == 2) MPI_Waitsome(2 * COMMS, requests, &count, indices, MPI_STATUSES_IGNORE);
            if (call == 3) MPI_Testsome(2 * COMMS, requests, &count, indices, MPI_STATUSES_IGNORE);
            if (call == 4) MPI_Testall(2 * COMMS, requests, &flag, MPI_STATUSES_IGNORE), count = flag * 2 * COMMS;
            ended += count;
        }
        for (int i = 0; i < COMMS; i++) CHECK(heard[i] == i && requests[COMMS + i] == MPI_REQUEST_NULL);
    }
}

/* More messages than a ring holds go to a worker at which nobody waits. */
static void a_wait_at_one_serves_the_others(void) {
    int word = 0;
    if (rank == 0) {
        for (int i = 0; i < 5000; i++) MPI_Send(&i, 1, MPI_INT, 1, 0, comms[0]);
        MPI_Send(&word, 1, MPI_INT, 1, 0, comms[1]);
    } else if (rank == 1) {
        MPI_Recv(&word, 1, MPI_INT, 0, 0, comms[1], MPI_STATUS_IGNORE);
        for (int i = 0; i < 5000; i++) {
            MPI_Recv(&word, 1, MPI_INT, 0, 0, comms[0], MPI_STATUS_IGNORE);
            CHECK(word == i);
        }
    }
}

static void add_slowly(void *from, void *to, int *count, MPI_Datatype *type) {
    for (is_in_function = 1; !has_exchanged;) usleep(100);
    for (int i = 0; i < *count; i++) ((int *)to)[i] += ((int *)from)[i];
}

static void *exchange_meanwhile(void *unused) {
    int heard;
    while (!is_in_function) usleep(100);
    MPI_Sendrecv(&rank, 1, MPI_INT, rank, 1, &heard, 1, MPI_INT, rank, 1, comms[0], MPI_STATUS_IGNORE);
    has_exchanged = 1;
    return NULL;
}

/* The function returns only once another thread has used the same communicator. */
static void a_users_function_holds_no_lock(MPI_Comm comm, int count) {
    static int own[LARGE], sums[LARGE];
    MPI_Op op;
    pthread_t other;
    MPI_Op_create(add_slowly, 1, &op);
    is_in_function = has_exchanged = 0;
    pthread_create(&other, NULL, exchange_meanwhile, NULL);
    for (int i = 0; i < count; i++) own[i] = i;
    MPI_Allreduce(own, sums, count, MPI_INT, op, comm);
    is_in_function = 1;
    pthread_join(other, NULL);
    for (int i = 0; i < count; i++) CHECK(sums[i] == i * size);
    MPI_Op_free(&op);
}

int main(void) {
    MPI_Comm fresh;
    setenv("RANKWIRE_WORKERS", "4", 1);
    start(MPI_THREAD_MULTIPLE);
    for (int i = 0; i < COMMS; i++)
        i % 2 ? MPI_Comm_split(MPI_COMM_WORLD, 0, rank, comms + i) : MPI_Comm_dup(MPI_COMM_WORLD, comms + i);
    a_wait_at_one_serves_the_others();
    one_array_holds_requests_of_all();
    threads_use_one_each();
    a_wait_at_one_serves_the_others();
    /* The first collectives of a communicator send messages, and later ones use shared memory. */
    MPI_Comm_dup(comms[0], &fresh);
    for (int count = 1; count <= LARGE; count *= 512) {
        a_users_function_holds_no_lock(fresh, count);
        a_users_function_holds_no_lock(comms[0], count);
    }
    MPI_Comm_free(&fresh);
    for (int i = 0; i < COMMS; i++) MPI_Comm_free(comms + i);
    return MPI_Finalize();
}
