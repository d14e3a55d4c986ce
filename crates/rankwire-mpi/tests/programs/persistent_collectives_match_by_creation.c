/* Ranks: 1 2 5 */
#include "check.h"

enum { SUMS = 4, ALL = SUMS + 3, LONG = 20000, ROUNDS = 40 };
static int in[SUMS][LONG], out[SUMS][LONG];

/* The sums look alike in pairs, so only their order of creation tells them apart. */
static int count_of(int sum) { return sum < 2 ? 1 : LONG; }

static void started_in_any_order(void) {
    MPI_Request made[ALL], shuffled[ALL], between;
    int news, own, everyone[8];
    for (int i = 0; i < SUMS; i++)
        MPI_Allreduce_init(in[i], out[i], count_of(i), MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, made + i);
    MPI_Bcast_init(&news, 1, MPI_INT, size - 1, WORLD, MPI_INFO_NULL, made + SUMS);
    MPI_Allgather_init(&own, 1, MPI_INT, everyone, 1, MPI_INT, WORLD, MPI_INFO_NULL, made + SUMS + 1);
    MPI_Barrier_init(WORLD, MPI_INFO_NULL, made + SUMS + 2);
    srand(rank + 1);
    for (int round = 0; round < ROUNDS; round++) {
        int blocking = 3, nonblocking = 5, early = rand() % (ALL + 1);
        for (int i = 0; i < ALL; i++) {
            int place = rand() % (i + 1);
            shuffled[i] = place < i ? shuffled[place] : made[i];
            shuffled[place] = made[i];
        }
        for (int i = 0; i < SUMS; i++) in[i][0] = in[i][count_of(i) - 1] = 1000 * i + round;
        news = rank == size - 1 ? round : -1, own = rank + round;

        for (int i = 0; i < early; i++) MPI_Start(shuffled + i);
        MPI_Iallreduce(MPI_IN_PLACE, &nonblocking, 1, MPI_INT, MPI_SUM, WORLD, &between);
        MPI_Allreduce(MPI_IN_PLACE, &blocking, 1, MPI_INT, MPI_SUM, WORLD);
        MPI_Startall(ALL - early, shuffled + early);
        MPI_Waitall(ALL, shuffled, MPI_STATUSES_IGNORE);
        MPI_Wait(&between, MPI_STATUS_IGNORE);

        CHECK(blocking == 3 * size && nonblocking == 5 * size && news == round);
        for (int i = 0; i < SUMS; i++)
            CHECK(out[i][0] == size * (1000 * i + round) && out[i][count_of(i) - 1] == out[i][0]);
        for (int peer = 0; peer < size; peer++) CHECK(everyone[peer] == peer + round);
    }
    for (int i = 0; i < ALL; i++) MPI_Request_free(made + i);
}

/* Each rank makes and starts it only after its predecessor has come back from both calls. */
static void neither_creation_nor_start_blocks(void) {
    MPI_Request request;
    int sum = 1;
    if (rank > 0) MPI_Recv(NULL, 0, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Allreduce_init(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &request);
    MPI_Start(&request);
    if (next > 0) MPI_Send(NULL, 0, MPI_INT, next, 0, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(sum == size);
    MPI_Request_free(&request);
}

int main(void) {
    MPI_Request unused;
    start(MPI_THREAD_SINGLE);
    started_in_any_order();
    neither_creation_nor_start_blocks();
    MPI_Barrier_init(WORLD, MPI_INFO_NULL, &unused);
    MPI_Request_free(&unused);
    return MPI_Finalize();
}
