/* Passes HANDLE for a communicator. */
#include <mpi.h>

/* It stands in for Open MPI's, whose address is that library's MPI_COMM_WORLD. */
char ompi_mpi_comm_world[512];

int main(void) {
    int rank;
    MPI_Init(0, 0);
    MPI_Comm_rank((MPI_Comm)HANDLE, &rank);
    return MPI_Finalize();
}
