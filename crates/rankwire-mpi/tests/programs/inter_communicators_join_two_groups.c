/* Ranks: 2 5 */
#include "check.h"

enum { LONG = 1200000 };
static int side, local, remote;

/* The world's rank of a member of the other group. */
static int other(int index) { return 2 * index + 1 - side; }

static void exchange(MPI_Comm inter) {
    int own, is_inter, heard;
    MPI_Status status;
    MPI_Comm_test_inter(inter, &is_inter);
    MPI_Comm_rank(inter, &own);
    MPI_Comm_size(inter, &local);
    MPI_Comm_remote_size(inter, &remote);
    CHECK(is_inter && own == rank / 2 && local == (size + 1 - side) / 2 && local + remote == size);
    if (own < remote) {
        MPI_Sendrecv(&rank, 1, MPI_INT, own, 3, &heard, 1, MPI_INT, MPI_ANY_SOURCE, 3, inter, &status);
        CHECK(heard == other(own) && status.MPI_SOURCE == own);
    }
}

static void collectives(MPI_Comm inter) {
    int sum = 0, heard, all[4], sent[16], own = rank / 2;
    for (int at = 0; at < remote; at++) sum += other(at);
    MPI_Barrier(inter);
    MPI_Allreduce(&rank, &heard, 1, MPI_INT, MPI_SUM, inter);
    CHECK(heard == sum);
    MPI_Allgather(&rank, 1, MPI_INT, all, 1, MPI_INT, inter);
    for (int at = 0; at < remote; at++) CHECK(all[at] == other(at));
    for (int at = 0; at < 16; at++) sent[at] = 100 * rank + at;
    MPI_Alltoall(sent, 1, MPI_INT, all, 1, MPI_INT, inter);
    for (int at = 0; at < remote; at++) CHECK(all[at] == 100 * other(at) + own);
    MPI_Reduce_scatter_block(sent, all, remote, MPI_INT, MPI_SUM, inter);
    for (int at = 0; at < remote; at++) CHECK(all[at] == 100 * sum + remote * (own * remote + at));

    /* The root is the last rank of the even group. */
    int root = side ? remote - 1 : own == local - 1 ? MPI_ROOT : MPI_PROC_NULL;
    heard = rank;
    MPI_Bcast(&heard, 1, MPI_INT, root, inter);
    CHECK(heard == (side ? other(root) : rank));
    MPI_Scatter(sent, 1, MPI_INT, &heard, 1, MPI_INT, root, inter);
    CHECK(heard == (side ? 100 * other(root) + own : rank));
    memset(all, 0, sizeof all);
    MPI_Gather(&rank, 1, MPI_INT, all, 1, MPI_INT, root, inter);
    for (int at = 0; at < remote; at++) CHECK(all[at] == (root == MPI_ROOT ? other(at) : 0));

    MPI_Request requests[2];
    int most;
    MPI_Reduce_init(&rank, &heard, 1, MPI_INT, MPI_SUM, root, inter, MPI_INFO_NULL, requests);
    for (int round = 0; round < 20; round++) {
        heard = -1;
        if (side) MPI_Start(requests);
        MPI_Iallreduce(&rank, &most, 1, MPI_INT, MPI_MAX, inter, requests + 1);
        if (!side) MPI_Start(requests);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(heard == (root == MPI_ROOT ? sum : -1) && most == other(remote - 1));
    }
    MPI_Request_free(requests);
}

static void long_reductions(MPI_Comm inter) {
    int *in = malloc(LONG * sizeof *in), *out = malloc(LONG * sizeof *out), count = LONG / local;
    for (int at = 0; at < LONG; at++) in[at] = at + side;
    MPI_Allreduce(in, out, LONG, MPI_INT, MPI_SUM, inter);
    for (int at = 0; at < LONG; at++) CHECK(out[at] == remote * (at + 1 - side));
    MPI_Reduce_scatter_block(in, out, count, MPI_INT, MPI_SUM, inter);
    for (int at = 0; at < count; at++) CHECK(out[at] == remote * (rank / 2 * count + at + 1 - side));
    free(in);
    free(out);
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm half, inter, twin, made;
    MPI_Group ours, theirs;
    MPI_Win window;
    int number;
    side = rank % 2;
    MPI_Comm_split(WORLD, side, 0, &half);
    CHECK(class_of(MPI_Intercomm_create(half, 0, WORLD, size, 9, &inter)) != MPI_SUCCESS);
    MPI_Intercomm_create(half, 0, WORLD, 1 - side, 9, &inter);
    exchange(inter);
    collectives(inter);
    long_reductions(inter);

    CHECK(class_of(MPI_Scan(&rank, &number, 1, MPI_INT, MPI_SUM, inter)) == MPI_ERR_COMM);
    CHECK(class_of(MPI_Win_create_dynamic(MPI_INFO_NULL, inter, &window)) == MPI_ERR_COMM);
    CHECK(class_of(MPI_Comm_remote_size(WORLD, &number)) == MPI_ERR_COMM);

    MPI_Comm_dup(inter, &twin);
    MPI_Comm_compare(inter, twin, &number);
    CHECK(number == MPI_CONGRUENT);
    MPI_Comm_compare(inter, half, &number);
    CHECK(number == MPI_UNEQUAL);
    collectives(twin);

    for (int high = 0; high < 2; high++) {
        MPI_Intercomm_merge(twin, side == high, &made);
        MPI_Comm_rank(made, &number);
        CHECK(number == rank / 2 + (side == high ? remote : 0));
        MPI_Barrier(made);
    }
    MPI_Comm_split(inter, rank / 2, 0, &made);
    CHECK((made == MPI_COMM_NULL) == (rank / 2 >= remote));
    if (made != MPI_COMM_NULL) {
        MPI_Allreduce(&rank, &number, 1, MPI_INT, MPI_SUM, made);
        CHECK(number == other(rank / 2));
    }

    MPI_Comm_group(inter, &ours);
    MPI_Comm_remote_group(inter, &theirs);
    MPI_Comm_create_from_group(ours, "a tag", MPI_INFO_NULL, MPI_ERRORS_RETURN, &made);
    MPI_Comm_compare(made, half, &number);
    CHECK(number == MPI_CONGRUENT && class_of(MPI_Send(NULL, 0, MPI_INT, 9, 0, made)) == MPI_ERR_RANK);
    MPI_Intercomm_create_from_groups(ours, local - 1, theirs, remote - 1, "both", MPI_INFO_NULL,
                                     MPI_ERRORS_ARE_FATAL, &made);
    exchange(made);
    collectives(made);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    number = MPI_Comm_create_from_group(MPI_GROUP_NULL, "", MPI_INFO_NULL, MPI_ERRORS_RETURN, &made);
    CHECK(class_of(number) == MPI_ERR_GROUP);
    return MPI_Finalize();
}
