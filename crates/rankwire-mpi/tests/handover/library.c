/* A C library that is given a communicator, and gives one back. */
#include <mpi.h>

int receive_from_anyone(MPI_Comm comm) {
    int value = -1;
    MPI_Recv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 5, comm, MPI_STATUS_IGNORE);
    return value;
}

MPI_Comm reversed(MPI_Comm comm) {
    int rank;
    MPI_Comm_rank(comm, &rank);
    MPI_Comm_split(comm, 0, -rank, &comm);
    return comm;
}
