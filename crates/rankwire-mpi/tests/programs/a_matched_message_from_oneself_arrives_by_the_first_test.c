/* Ranks: 1 2 */
#include "check.h"

int main(void) {
    static char out[1 << 20], in[sizeof out];
    start(MPI_THREAD_SINGLE);
    for (int len = 1; len <= sizeof out; len *= 32) {
        MPI_Request sent, received;
        MPI_Message message;
        int has_ended;
        out[len - 1] = 7;
        MPI_Issend(out, len, MPI_CHAR, rank, 0, WORLD, &sent);
        MPI_Mprobe(rank, 0, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Imrecv(in, len, MPI_CHAR, &message, &received);
        MPI_Test(&received, &has_ended, MPI_STATUS_IGNORE);
        CHECK(has_ended && in[len - 1] == 7);
        MPI_Wait(&sent, MPI_STATUS_IGNORE);
    }
    return MPI_Finalize();
}
