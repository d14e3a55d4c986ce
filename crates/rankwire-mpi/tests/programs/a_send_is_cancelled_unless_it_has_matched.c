/* Ranks: 1 2 */
#include "check.h"

static char outgoing[1 << 20], incoming[1 << 20];

static int is_cancelled(MPI_Request *request) {
    MPI_Status status;
    int flag;
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &flag);
    return flag;
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    for (int len = 0; len <= 1 << 20; len = len ? len * 32 : 1) {
        MPI_Request send;
        MPI_Message message;
        int has_come;
        MPI_Issend(outgoing, len, MPI_CHAR, next, 1, WORLD, &send);
        MPI_Cancel(&send);
        CHECK(is_cancelled(&send));
        MPI_Barrier(WORLD);
        MPI_Iprobe(previous, 1, WORLD, &has_come, MPI_STATUS_IGNORE);
        CHECK(!has_come);
        MPI_Barrier(WORLD);

        memset(outgoing, len % 251, len);
        MPI_Issend(outgoing, len, MPI_CHAR, next, 2, WORLD, &send);
        MPI_Mprobe(previous, 2, WORLD, &message, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
        MPI_Cancel(&send);
        MPI_Barrier(WORLD);
        MPI_Mrecv(incoming, len, MPI_CHAR, &message, MPI_STATUS_IGNORE);
        CHECK(!is_cancelled(&send) && !memcmp(incoming, outgoing, len));
    }
    return MPI_Finalize();
}
