#include "check.h"

enum { MANY = 6, LARGE = 1 << 16 };
static int large_out[LARGE], large_in[LARGE];

/* Small receives, with a null request, a large receive or a truncated one at `odd`. */
static void mix(int odd, int kind, int is_early) {
    int out[MANY][2], in[MANY] = {0}, count;
    MPI_Request sends[MANY], receives[MANY];
    MPI_Status statuses[MANY];
    memset(statuses, 0x55, sizeof statuses);
    large_in[LARGE - 1] = 0, large_out[LARGE - 1] = 7;
    for (int i = 0; i < MANY; i++) {
        out[i][0] = out[i][1] = 100 * rank + i;
        if (i != odd || kind == 2) MPI_Isend(out[i], 1 + (i == odd), MPI_INT, next, i, WORLD, sends + i);
        else if (kind == 1) MPI_Isend(large_out, LARGE, MPI_INT, next, i, WORLD, sends + i);
        else sends[i] = MPI_REQUEST_NULL;
    }
    if (is_early) MPI_Barrier(WORLD);
    for (int i = 0; i < MANY; i++) {
        if (i != odd || kind == 2) MPI_Irecv(in + i, 1, MPI_INT, previous, i, WORLD, receives + i);
        else if (kind == 1) MPI_Irecv(large_in, LARGE, MPI_INT, previous, i, WORLD, receives + i);
        else receives[i] = MPI_REQUEST_NULL;
    }
    int code = MPI_Waitall(MANY, receives, statuses);
    CHECK(class_of(code) == (kind == 2 ? MPI_ERR_IN_STATUS : MPI_SUCCESS));
    for (int i = 0; i < MANY; i++) {
        int is_null = i == odd && kind == 0, is_large = i == odd && kind == 1;
        MPI_Get_count(statuses + i, MPI_INT, &count);
        CHECK(receives[i] == MPI_REQUEST_NULL && count == (is_null ? 0 : is_large ? LARGE : 1));
        CHECK(statuses[i].MPI_TAG == (is_null ? MPI_ANY_TAG : i));
        CHECK(is_null || (is_large ? large_in[LARGE - 1] == 7 : in[i] == 100 * previous + i));
        CHECK(kind != 2 || class_of(statuses[i].MPI_ERROR) == (i == odd ? MPI_ERR_TRUNCATE : 0));
    }
    CHECK(MPI_Waitall(MANY, sends, MPI_STATUSES_IGNORE) == MPI_SUCCESS);
}

static void a_receive_outlives_its_communicator(int frees_first) {
    MPI_Comm reversed;
    MPI_Request request;
    MPI_Status status;
    int heard = -1;
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    MPI_Irecv(&heard, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, reversed, &request);
    MPI_Send(&rank, 1, MPI_INT, size - 1 - next, 9, reversed);
    if (frees_first) MPI_Comm_free(&reversed);
    MPI_Wait(&request, &status);
    CHECK(heard == previous && status.MPI_SOURCE == size - 1 - previous && status.MPI_TAG == 9);
    if (!frees_first) MPI_Comm_free(&reversed);
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN);
    for (int i = 0; i < MANY * 3 * 2; i++) mix(i % MANY, i / MANY % 3, i / MANY / 3);
    a_receive_outlives_its_communicator(0);
    a_receive_outlives_its_communicator(1);

    MPI_Request pair[2];
    MPI_Status status;
    int heard, step, flag;
    MPI_Recv_init(&heard, 1, MPI_INT, previous, 0, WORLD, pair);
    MPI_Send_init(&step, 1, MPI_INT, next, 0, WORLD, pair + 1);
    for (step = 0; step < 3; step++) {
        MPI_Startall(2, pair);
        CHECK(MPI_Waitall(2, pair, MPI_STATUSES_IGNORE) == MPI_SUCCESS && heard == step);
    }
    CHECK(!MPI_Request_free(pair) && !MPI_Request_free(pair + 1));

    MPI_Irecv(&heard, 1, MPI_INT, previous, 1, WORLD, pair);
    MPI_Cancel(pair);
    MPI_Wait(pair, &status);
    MPI_Test_cancelled(&status, &flag);
    CHECK(flag);

    MPI_Irecv(&heard, 1, MPI_INT, previous, 2, WORLD, pair);
    MPI_Send(&rank, 1, MPI_INT, next, 2, WORLD);
    pair[1] = pair[0];
    CHECK(class_of(MPI_Waitall(2, pair, MPI_STATUSES_IGNORE)) == MPI_ERR_REQUEST);
    CHECK(MPI_Wait(pair, &status) == MPI_SUCCESS && heard == previous);
    return MPI_Finalize();
}
