/* Ranks: 1 2 */
#include "check.h"

int main(void) {
    static char bytes[1 << 20];
    start(MPI_THREAD_SINGLE);
    for (int len = 1; len <= sizeof bytes; len *= 32) {
        MPI_Request request;
        MPI_Status status;
        int has_ended, is_cancelled;
        MPI_Issend(bytes, len, MPI_CHAR, rank, 0, WORLD, &request);
        MPI_Cancel(&request);
        MPI_Test(&request, &has_ended, &status);
        CHECK(has_ended && !MPI_Test_cancelled(&status, &is_cancelled) && is_cancelled);
    }
    return MPI_Finalize();
}
