#include "finalized_peer.h"

int main(void) {
    play(MPI_THREAD_SINGLE);
    return MPI_Finalize();
}
