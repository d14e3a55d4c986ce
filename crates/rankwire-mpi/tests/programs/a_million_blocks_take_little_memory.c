/* Ranks: 2 */
#include <sys/resource.h>

#include "check.h"

enum { BLOCKS = 1 << 20, MOST_BYTES_PER_BLOCK = 40 };

static int lens[BLOCKS], places[BLOCKS], spread[4 * BLOCKS], packed[2 * BLOCKS];

static long peak_bytes(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss * 1024;
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    int total = 0;
    for (int i = 0; i < BLOCKS; i++) {
        /* An odd factor shuffles the blocks, and their lengths follow no stride. */
        places[i] = 4 * (i * 40503u % BLOCKS) + 1;
        lens[i] = 1 + __builtin_parity(i);
        total += lens[i];
    }
    for (int i = 0; i < total; i++) packed[i] = i + 1;
    memset(spread, -1, sizeof spread);
    MPI_Sendrecv_replace(spread, 1 << 18, MPI_INT, next, 0, previous, 0, WORLD, MPI_STATUS_IGNORE);

    long before = peak_bytes();
    MPI_Datatype type;
    MPI_Type_indexed(BLOCKS, lens, places, MPI_INT, &type);
    MPI_Type_commit(&type);
    if (rank == 0) {
        MPI_Send(packed, total, MPI_INT, 1, 0, WORLD);
        MPI_Recv(spread, 1, type, 1, 0, WORLD, MPI_STATUS_IGNORE);
    } else {
        MPI_Recv(spread, 1, type, 0, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Send(spread, 1, type, 0, 0, WORLD);
    }
    CHECK(peak_bytes() - before < (long)BLOCKS * MOST_BYTES_PER_BLOCK);

    for (int i = 0, expected = 1; i < BLOCKS; i++) {
        for (int at = -1; at < 3; at++) {
            CHECK(spread[places[i] + at] == (0 <= at && at < lens[i] ? expected++ : -1));
        }
    }
    return MPI_Finalize();
}
