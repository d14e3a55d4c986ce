/* Rank 1 finalizes early, and rank 2 answers each question of rank 0 after a while. */
#include <unistd.h>

#include "check.h"

enum { GONE = 1, ALIVE = 2, LONG = 1 << 18 };
static int spare, answer, long_message[LONG];

static void answer_questions(void) {
    for (int goes_on = 1; goes_on;) {
        MPI_Recv(&goes_on, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        usleep(20000);
        if (goes_on) MPI_Send(&rank, 1, MPI_INT, 0, 0, WORLD);
    }
}

static void ask(MPI_Request *request) {
    answer = -1;
    MPI_Irecv(&answer, 1, MPI_INT, ALIVE, 0, WORLD, request);
    MPI_Send(&(int){1}, 1, MPI_INT, ALIVE, 0, WORLD);
}

#define OK(call) CHECK((call) == MPI_SUCCESS)

static void stays_pending_until_cancelled(MPI_Request request) {
    MPI_Request pair[2] = {request, MPI_REQUEST_NULL};
    MPI_Status status;
    int flag, index, count, indices[2];
    OK(MPI_Test(pair, &flag, &status));
    CHECK(!flag);
    OK(MPI_Request_get_status(request, &flag, &status));
    CHECK(!flag);
    OK(MPI_Testall(2, pair, &flag, MPI_STATUSES_IGNORE));
    CHECK(!flag);
    OK(MPI_Testany(2, pair, &index, &flag, &status));
    CHECK(!flag);
    OK(MPI_Testsome(2, pair, &count, indices, MPI_STATUSES_IGNORE));
    CHECK(count == 0);
    ask(pair + 1);
    OK(MPI_Waitany(2, pair, &index, &status));
    CHECK(index == 1 && answer == ALIVE);
    ask(pair + 1);
    OK(MPI_Waitsome(2, pair, &count, indices, MPI_STATUSES_IGNORE));
    CHECK(count == 1 && indices[0] == 1 && answer == ALIVE);
    OK(MPI_Cancel(pair));
    OK(MPI_Wait(pair, &status));
    MPI_Test_cancelled(&status, &flag);
    CHECK(flag);
}

static void outlive_the_peer(void) {
    MPI_Request early, early_send, late, pair[2];
    MPI_Message message;
    MPI_Status status;
    int flag, index;
    MPI_Irecv(&spare, 1, MPI_INT, GONE, 1, WORLD, &early);
    MPI_Issend(&rank, 1, MPI_INT, GONE, 1, WORLD, &early_send);
    MPI_Send(NULL, 0, MPI_INT, GONE, 0, WORLD);
    CHECK(MPI_Probe(GONE, 1, WORLD, &status) != MPI_SUCCESS);

    OK(MPI_Iprobe(GONE, 1, WORLD, &flag, &status));
    CHECK(!flag);
    OK(MPI_Improbe(GONE, 1, WORLD, &flag, &message, &status));
    CHECK(!flag);
    OK(MPI_Recv(&answer, 1, MPI_INT, GONE, 2, WORLD, &status));
    CHECK(answer == GONE);
    OK(MPI_Send(&rank, 1, MPI_INT, GONE, 1, WORLD));

    stays_pending_until_cancelled(early);
    stays_pending_until_cancelled(early_send);
    OK(MPI_Irecv(&spare, 1, MPI_INT, GONE, 1, WORLD, &late));
    stays_pending_until_cancelled(late);
    OK(MPI_Isend(long_message, LONG, MPI_INT, GONE, 1, WORLD, &late));
    stays_pending_until_cancelled(late);
    OK(MPI_Recv_init(&spare, 1, MPI_INT, GONE, 1, WORLD, &late));
    OK(MPI_Start(&late));
    stays_pending_until_cancelled(late);
    OK(MPI_Start(&late));
    OK(MPI_Request_free(&late));

    CHECK(MPI_Recv(&spare, 1, MPI_INT, GONE, 1, WORLD, &status) != MPI_SUCCESS);
    CHECK(MPI_Ssend(&rank, 1, MPI_INT, GONE, 1, WORLD) != MPI_SUCCESS);
    for (int i = 0; i < 2; i++) MPI_Irecv(long_message + i, 1, MPI_INT, GONE, 1, WORLD, pair + i);
    CHECK(MPI_Waitany(2, pair, &index, &status) != MPI_SUCCESS && index == 0);
    CHECK(MPI_Wait(pair + 1, &status) != MPI_SUCCESS);
    MPI_Send(&(int){0}, 1, MPI_INT, ALIVE, 0, WORLD);
}

static void play(int level) {
    start(level);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (rank == 0) outlive_the_peer();
    if (rank == ALIVE) answer_questions();
    if (rank == GONE) {
        MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Send(&rank, 1, MPI_INT, 0, 2, WORLD);
    }
}
