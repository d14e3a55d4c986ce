/* Ranks: 2 3 */
#include "check.h"

/* More than are shared at a time, so that the last come from the heap. */
enum { MANY = 400 };

static void count_in(long *counter) {
    long one = 1, old;
    MPI_Win window;
    *counter = 0;
    MPI_Win_create(counter, sizeof *counter, sizeof *counter, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    for (long i = 0; i < 10; i++) {
        MPI_Fetch_and_op(&one, &old, MPI_LONG, next, 0, MPI_SUM, window);
        MPI_Win_flush(next, window);
        CHECK(old == i);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    CHECK(*counter == 10);
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    /* The second round gets memory that the first has freed. */
    for (int round = 0; round < 2; round++) {
        long *all[MANY];
        for (int i = 0; i < MANY; i++) {
            MPI_Alloc_mem((1 + i) * sizeof(long), MPI_INFO_NULL, &all[i]);
            for (int at = 0; at <= i; at++) all[i][at] = i;
        }
        for (int i = 0; i < MANY; i++) CHECK(all[i][0] == i && all[i][i] == i);
        count_in(all[0]);
        count_in(all[MANY - 1]);
        for (int i = 0; i < MANY; i++) MPI_Free_mem(all[i]);
    }
    MPI_Finalize();
}
