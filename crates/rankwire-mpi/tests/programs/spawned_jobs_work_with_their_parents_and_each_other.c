/* Ranks: 1 2 */
/* $CHILD_ENV holds further variables for the first job that is spawned. */
#include <unistd.h>

#include "check.h"

enum { LONG = 700000 };

/* Messages of each protocol, collectives and a window, on a communicator that spans jobs. */
static void exercise(MPI_Comm comm) {
    static int out[LONG], in[LONG];
    int own, all, sum, cell = -1;
    MPI_Comm_rank(comm, &own);
    MPI_Comm_size(comm, &all);
    int to = (own + 1) % all, from = (own + all - 1) % all;
    for (int count = 7; count <= LONG; count *= 10) {
        MPI_Status status;
        for (int i = 0; i < count; i++) out[i] = i + own;
        MPI_Sendrecv(out, count, MPI_INT, to, count, in, count, MPI_INT, MPI_ANY_SOURCE, count, comm, &status);
        CHECK(status.MPI_SOURCE == from);
        for (int i = 0; i < count; i++) CHECK(in[i] == i + from);
    }
    MPI_Request request;
    MPI_Allreduce_init(&own, &sum, 1, MPI_INT, MPI_SUM, comm, MPI_INFO_NULL, &request);
    MPI_Start(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Request_free(&request);
    CHECK(sum == all * (all - 1) / 2);
    MPI_Win window;
    MPI_Win_create(&cell, sizeof cell, sizeof cell, MPI_INFO_NULL, comm, &window);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, to, 0, window);
    MPI_Put(&own, 1, MPI_INT, to, 0, 1, MPI_INT, window);
    MPI_Win_unlock(to, window);
    MPI_Win_free(&window);
    CHECK(cell == from);
}

static MPI_Comm merged(MPI_Comm inter, int is_high) {
    int one = 1, count, remote;
    MPI_Comm both, twin, part;
    MPI_Group group;
    MPI_Comm_dup(inter, &twin);
    MPI_Allreduce(&one, &count, 1, MPI_INT, MPI_SUM, twin);
    MPI_Comm_remote_size(inter, &remote);
    CHECK(count == remote);
    MPI_Comm_free(&twin);
    MPI_Intercomm_merge(inter, is_high, &both);
    exercise(both);
    MPI_Comm_rank(both, &count);
    MPI_Comm_split(both, count % 2, -count, &part);
    exercise(part);
    MPI_Comm_group(part, &group);
    MPI_Comm_create_group(both, group, 3, &twin);
    exercise(twin);
    MPI_Comm_create_from_group(group, "again", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &twin);
    exercise(twin);
    return both;
}

/* A message that waits in the job's own communicators must not match one of the new ones. */
static void keeps_messages_apart(MPI_Comm inter) {
    MPI_Comm own[4], shared[4];
    int is_there;
    for (int i = 0; i < 4; i++) MPI_Comm_dup(WORLD, own + i), MPI_Comm_dup(inter, shared + i);
    MPI_Request sent[4];
    for (int i = 0; i < 4; i++) MPI_Isend(NULL, 0, MPI_INT, rank, 0, own[i], sent + i);
    for (int i = 0; i < 4; i++) MPI_Probe(rank, 0, own[i], MPI_STATUS_IGNORE);
    for (int i = 0; i < 4; i++) {
        MPI_Iprobe(MPI_ANY_SOURCE, 0, shared[i], &is_there, MPI_STATUS_IGNORE);
        CHECK(!is_there);
    }
    for (int i = 0; i < 4; i++) MPI_Recv(NULL, 0, MPI_INT, rank, 0, own[i], MPI_STATUS_IGNORE);
    MPI_Waitall(4, sent, MPI_STATUSES_IGNORE);
}

static int attribute(int key) {
    int *value, is_set;
    MPI_Comm_get_attr(WORLD, key, &value, &is_set);
    return is_set ? *value : -1;
}

static void fails_to_spawn(const char *command, int ranks) {
    int codes[2] = {0, 0};
    MPI_Comm none;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    int code = MPI_Comm_spawn(command, MPI_ARGV_NULL, ranks, MPI_INFO_NULL, 0, WORLD, &none, codes);
    CHECK(class_of(code) == MPI_ERR_SPAWN && none == MPI_COMM_NULL);
    CHECK(rank || ranks < 2 || codes[1] == MPI_ERR_SPAWN);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

int main(int argc, char **argv) {
    MPI_Comm parent, first, second = MPI_COMM_NULL, family, everyone;
    char text[1024];
    start(MPI_THREAD_SINGLE);
    MPI_Comm_get_parent(&parent);
    if (parent == MPI_COMM_NULL) {
        CHECK(attribute(MPI_UNIVERSE_SIZE) >= 1);
        fails_to_spawn("./no such program", 2);
        fails_to_spawn(argv[0], -1);
        char *commands[] = {argv[0], argv[0]}, *words[] = {"a b", "", NULL}, **arguments[] = {words, words + 1};
        int counts[] = {1, 2}, codes[] = {-1, -1, -1};
        MPI_Info hints[2];
        MPI_Info_create(hints);
        snprintf(text, sizeof text, "GIVEN=x=y\r\n%s", getenv("CHILD_ENV") ?: "");
        MPI_Info_set(hints[0], "env", text);
        MPI_Info_set(hints[0], "wdir", "/");
        hints[1] = hints[0];
        MPI_Comm_spawn_multiple(2, commands, arguments, counts, hints, size - 1, WORLD, &first, codes);
        CHECK(!codes[0] && !codes[1] && !codes[2]);
        keeps_messages_apart(first);
        family = merged(first, 0);
        /* Only one of the parents knows the second job. */
        if (!rank) MPI_Comm_spawn(argv[0], MPI_ARGV_NULL, 2, MPI_INFO_NULL, 0, MPI_COMM_SELF, &second, MPI_ERRCODES_IGNORE);
    } else if (argc > 1) {
        CHECK(size == 3 && attribute(MPI_APPNUM) == (rank > 0));
        CHECK(argc == (rank ? 2 : 3) && !strcmp(argv[1], rank ? "" : "a b"));
        CHECK(!strcmp(getenv("GIVEN"), "x=y") && !strcmp(getcwd(text, sizeof text), "/"));
        keeps_messages_apart(parent);
        family = merged(parent, 1);
    } else {
        family = WORLD, second = parent;
    }
    MPI_Intercomm_create(family, 0, second, 0, 9, &everyone);
    merged(everyone, family == WORLD);
    if (parent == MPI_COMM_NULL) {
        MPI_Comm_disconnect(&first);
    } else if (argc > 1) {
        MPI_Comm_disconnect(&parent);
        MPI_Comm_get_parent(&parent);
        CHECK(parent == MPI_COMM_NULL);
    }
    return MPI_Finalize();
}
