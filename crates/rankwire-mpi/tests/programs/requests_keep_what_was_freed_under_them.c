#include "check.h"

static int errors, releases;

static void count_error(MPI_Comm *comm, int *code, ...) {
    char name[MPI_MAX_OBJECT_NAME];
    int len;
    MPI_Comm_get_name(*comm, name, &len);
    CHECK(!strcmp(name, "doomed"));
    errors++;
}

static MPI_Comm doomed(void) {
    MPI_Comm comm;
    MPI_Errhandler handler;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_name(comm, "doomed");
    MPI_Comm_create_errhandler(count_error, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    MPI_Errhandler_free(&handler);
    return comm;
}

static void errors_reach_the_handler_of_a_freed_communicator(void) {
    MPI_Comm comm = doomed();
    MPI_Request requests[3];
    MPI_Message message;
    int pair[2] = {0}, one[4];
    MPI_Irecv(one, 1, MPI_INT, previous, 0, comm, requests);
    MPI_Irecv(one + 1, 1, MPI_INT, previous, 1, comm, requests + 1);
    MPI_Recv_init(one + 2, 1, MPI_INT, previous, 2, comm, requests + 2);
    for (int tag = 0; tag < 4; tag++) MPI_Send(pair, 2, MPI_INT, next, tag, comm);
    MPI_Mprobe(previous, 3, comm, &message, MPI_STATUS_IGNORE);
    MPI_Comm_free(&comm);

    CHECK(MPI_Wait(requests, MPI_STATUS_IGNORE) != MPI_SUCCESS && errors == 1);
    CHECK(MPI_Waitall(1, requests + 1, MPI_STATUSES_IGNORE) != MPI_SUCCESS && errors == 2);
    MPI_Start(requests + 2);
    CHECK(MPI_Wait(requests + 2, MPI_STATUS_IGNORE) != MPI_SUCCESS && errors == 3);
    MPI_Request_free(requests + 2);
    MPI_Imrecv(one + 3, 1, MPI_INT, &message, requests);
    CHECK(MPI_Wait(requests, MPI_STATUS_IGNORE) != MPI_SUCCESS && errors == 4);
}

static void add_ends(void *in, void *inout, int *len, MPI_Datatype *type) {
    for (int i = 0; i < 3; i += 2) ((int *)inout)[i] += ((int *)in)[i];
}

static void persistent_requests_keep_their_arguments(void) {
    MPI_Comm comm = doomed();
    MPI_Datatype ends;
    MPI_Op op;
    MPI_Request requests[3];
    int own[3], sum[3] = {0, -1, 0}, heard[3] = {0, -1, 0};
    MPI_Type_vector(2, 1, 2, MPI_INT, &ends);
    MPI_Type_commit(&ends);
    MPI_Op_create(add_ends, 1, &op);
    MPI_Allreduce_init(own, sum, 1, ends, op, comm, MPI_INFO_NULL, requests);
    MPI_Recv_init(heard, 1, ends, previous, 0, comm, requests + 1);
    MPI_Send_init(own, 1, ends, next, 0, comm, requests + 2);
    MPI_Type_free(&ends);
    MPI_Op_free(&op);
    MPI_Comm_free(&comm);
    for (int round = 1; round < 4; round++) {
        own[0] = round, own[1] = 0, own[2] = rank;
        MPI_Startall(3, requests);
        CHECK(MPI_Waitall(3, requests, MPI_STATUSES_IGNORE) == MPI_SUCCESS);
        CHECK(sum[0] == size * round && sum[1] == -1 && sum[2] == size * (size - 1) / 2);
        CHECK(heard[0] == round && heard[1] == -1 && heard[2] == previous);
    }
    for (int i = 0; i < 3; i++) MPI_Request_free(requests + i);
}

static int count_release(void *state) { return releases++, MPI_SUCCESS; }

static void freed_requests_go_on(void) {
    MPI_Request request, copy;
    static int heard = -1;
    MPI_Irecv(&heard, 1, MPI_INT, previous, 0, WORLD, &request);
    MPI_Request_free(&request);
    MPI_Barrier(WORLD);
    MPI_Issend(&rank, 1, MPI_INT, next, 0, WORLD, &request);
    MPI_Request_free(&request);
    MPI_Sendrecv(NULL, 0, MPI_INT, next, 0, NULL, 0, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    while (*(volatile int *)&heard != previous) MPI_Iprobe(previous, 9, WORLD, &(int){0}, MPI_STATUS_IGNORE);

    /* A message that is too long for a freed receive is dropped, whenever it came. */
    MPI_Irecv(NULL, 0, MPI_INT, previous, 1, WORLD, &request);
    MPI_Send(&rank, 1, MPI_INT, next, 1, WORLD);
    MPI_Sendrecv(NULL, 0, MPI_INT, next, 1, NULL, 0, MPI_INT, previous, 1, WORLD, MPI_STATUS_IGNORE);
    CHECK(MPI_Request_free(&request) == MPI_SUCCESS);

    MPI_Grequest_start(NULL, count_release, NULL, NULL, &request);
    copy = request;
    MPI_Request_free(&request);
    CHECK(releases == 0);
    MPI_Grequest_complete(copy);
    CHECK(releases == 1);
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    errors_reach_the_handler_of_a_freed_communicator();
    persistent_requests_keep_their_arguments();
    freed_requests_go_on();
    return MPI_Finalize();
}
