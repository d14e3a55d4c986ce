/* Ranks: 2 */
#define _GNU_SOURCE
#include "file.h"
#include <fcntl.h>

static char message[4 << 20];

int main(void) {
    start(MPI_THREAD_SINGLE);
    const char *path = scratch_path();
    MPI_File file = open_small(path, NEW);
    MPI_Request requests[2];
    int plain = open(path, O_RDWR), value = rank;

    /* An independent write ends while a collective one waits for the other rank. */
    if (rank == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    OK(MPI_File_iwrite_at_all(file, 4 * rank, &value, 1, MPI_INT, &requests[0]));
    OK(MPI_File_iwrite_at(file, 8 + 4 * rank, &value, 1, MPI_INT, &requests[1]));
    OK(MPI_Wait(&requests[1], MPI_STATUS_IGNORE));
    if (rank == 0) MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
    OK(MPI_Wait(&requests[0], MPI_STATUS_IGNORE));

    /* Rank 0's write is stuck in the kernel until rank 1 has had its message received. */
    OK(MPI_File_set_atomicity(file, 1));
    for (int blocks = 0; blocks < 2; blocks++) {
        MPI_Barrier(WORLD);
        if (rank == 1) CHECK(fcntl(plain, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0);
        MPI_Barrier(WORLD);
        if (rank == 1) {
            usleep(50000);
            MPI_Ssend(message, sizeof message, MPI_CHAR, 0, 0, WORLD);
            CHECK(fcntl(plain, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK}) == 0);
            continue;
        }
        MPI_Irecv(message, sizeof message, MPI_CHAR, 1, 0, WORLD, &requests[0]);
        OK(blocks ? MPI_File_write_at(file, 0, &value, 1, MPI_INT, MPI_STATUS_IGNORE)
                  : MPI_File_iwrite_at(file, 0, &value, 1, MPI_INT, &requests[1]));
        OK(MPI_Waitall(2, requests, MPI_STATUSES_IGNORE));
    }
    OK(MPI_File_close(&file));
    return MPI_Finalize();
}
