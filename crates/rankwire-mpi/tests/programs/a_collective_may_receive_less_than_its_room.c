/* Ranks: 2 3 6 */
#include "check.h"

enum { MOST = 6, LONG = 70000, SPARE = 3, UNTOUCHED = -1 };
static int in[MOST * (LONG + SPARE)], out[2 * MOST * (LONG + SPARE)];
static int sent[MOST], sent_at[MOST], rooms[MOST], rooms_at[MOST], room, stride;

static int value(int from, int index) { return from * 1000000 + index; }

/* Checks one block of the output, whose data starts at `first` in its sender's input, and clears it. */
static void holds(int block, int from, int first, int count) {
    for (int i = 0; i < room; i++) {
        int *at = out + (block * room + i) * stride;
        CHECK(*at == (i < count ? value(from, first + i) : UNTOUCHED));
        *at = UNTOUCHED;
    }
}

static void with_room(MPI_Comm comm, int count, MPI_Datatype type) {
    MPI_Request request;
    int root = size - 1;
    room = count + SPARE;
    for (int p = 0; p < size; p++) {
        sent[p] = count - p % 2, sent_at[p] = p * count;
        rooms[p] = room, rooms_at[p] = p * room;
    }
    MPI_Scatterv(in, sent, sent_at, MPI_INT, out, room, type, root, comm);
    holds(0, root, rank * count, sent[rank]);
    MPI_Scatterv_init(in, sent, sent_at, MPI_INT, out, room, type, 0, comm, MPI_INFO_NULL, &request);
    MPI_Start(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Request_free(&request);
    holds(0, 0, rank * count, sent[rank]);

    MPI_Igatherv(in, sent[rank], MPI_INT, out, rooms, rooms_at, type, root, comm, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int p = 0; p < size && rank == root; p++) holds(p, p, 0, sent[p]);
    MPI_Alltoallv(in, sent, sent_at, MPI_INT, out, rooms, rooms_at, type, comm);
    for (int p = 0; p < size; p++) holds(p, p, rank * count, sent[rank]);
    MPI_Allgatherv(in, sent[rank], MPI_INT, out, rooms, rooms_at, type, comm);
    for (int p = 0; p < size; p++) holds(p, p, 0, sent[p]);
    MPI_Allgather(in, count, MPI_INT, out, room, type, comm);
    for (int p = 0; p < size; p++) holds(p, p, 0, count);

    if (size > 4) return;
    MPI_Scatter(in, count, MPI_INT, out, room, type, root, comm);
    holds(0, root, rank * count, count);
    MPI_Gather(in, count, MPI_INT, out, room, type, root, comm);
    for (int p = 0; p < size && rank == root; p++) holds(p, p, 0, count);
}

/* Ranks that only send need not see the error. */
static void fails_on(int receiver, int code) {
    CHECK(rank != receiver || code != MPI_SUCCESS);
    CHECK(MPI_Barrier(WORLD) == MPI_SUCCESS);
}

static void data_at_risk(int count) {
    int more = count + (rank == 1), less = count - (rank == 1);
    for (int p = 0; p < size; p++) sent[p] = count, sent_at[p] = p * count;
    fails_on(1, MPI_Scatterv(in, sent, sent_at, MPI_INT, out, less, MPI_INT, 0, WORLD));
    fails_on(1, MPI_Scatter(in, count, MPI_INT, out, less, MPI_INT, 0, WORLD));
    fails_on(1, MPI_Scatter(in, count, MPI_INT, out, less, MPI_INT, 1, WORLD));
    fails_on(0, MPI_Gatherv(in, more, MPI_INT, out, sent, sent_at, MPI_INT, 0, WORLD));
    fails_on(1, MPI_Gatherv(in, more, MPI_INT, out, sent, sent_at, MPI_INT, 1, WORLD));
    fails_on(0, MPI_Gather(in, more, MPI_INT, out, count, MPI_INT, 0, WORLD));
    fails_on(1, MPI_Allgather(in, more, MPI_INT, out, count, MPI_INT, WORLD));
    fails_on(1, MPI_Allreduce(in, out, more, MPI_INT, MPI_SUM, WORLD));
    fails_on(1, MPI_Bcast(out, more, MPI_INT, 0, WORLD));
    if (size > 4) fails_on(0, MPI_Gather(in, count, MPI_INT, out, count + 1, MPI_INT, 0, WORLD));
}

int main(void) {
    MPI_Comm twin;
    MPI_Datatype spaced;
    start(MPI_THREAD_SINGLE);
    MPI_Comm_dup(WORLD, &twin);
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced);
    MPI_Type_commit(&spaced);
    for (int i = 0; i < MOST * (LONG + SPARE); i++) in[i] = value(rank, i);
    memset(out, UNTOUCHED, sizeof out);
    stride = 1;
    with_room(WORLD, 1, MPI_INT);
    with_room(WORLD, LONG, MPI_INT);
    stride = 2;
    with_room(twin, 300, spaced);

    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    data_at_risk(4);
    data_at_risk(LONG);
    return MPI_Finalize();
}
