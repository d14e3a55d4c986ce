/* Ranks: 3 5 */
#include "check.h"

enum { MOST = 5, LONG = 30000 };
static int all[MOST * LONG];

static void fill(int first, int count) {
    memset(all, -1, sizeof all);
    for (int i = first; i < first + count; i++) all[i] = i;
}

static void holds(int first, int count) {
    for (int i = first; i < first + count; i++) CHECK(all[i] == i);
}

static void aliased(int count) {
    int first = rank * count, *own = all + first;
    fill(first, count);
    MPI_Allgather(own, count, MPI_INT, all, count, MPI_INT, WORLD);
    holds(0, size * count);
    fill(first, count);
    MPI_Gather(own, count, MPI_INT, all, count, MPI_INT, 1, WORLD);
    holds(0, rank == 1 ? size * count : 0);
    fill(0, rank == 2 ? size * count : 0);
    MPI_Scatter(all, count, MPI_INT, own, count, MPI_INT, 2, WORLD);
    holds(first, count);
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    aliased(2);
    aliased(LONG);
    return MPI_Finalize();
}
