/* Every rank prints without flushing, and rank 1 then fails as its argument says. It is C++ too. */
#include <signal.h>

#include "../check.h"
#ifdef __cplusplus
#include <iostream>
#define SAY(text) (std::cout << text)
#else
#define SAY(text) fputs(text, stdout)
#endif

int main(int argc, char **argv) {
    SAY("before\n");
    start(MPI_THREAD_SINGLE);
    SAY("whole\nunfinished");
    MPI_Barrier(WORLD);
    if (rank == 1 && !strcmp(argv[1], "signal")) raise(SIGKILL);
    if (rank == 1 && !strcmp(argv[1], "abort")) MPI_Abort(WORLD, 3);
    if (rank == 1 && !strcmp(argv[1], "error")) MPI_Barrier(MPI_COMM_NULL);
    MPI_Barrier(WORLD);
    return MPI_Finalize();
}
