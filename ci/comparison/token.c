/* Passes a token round all ranks 1,000 times, and prints the seconds that this took. */
#include <mpi.h>
#include <stdio.h>

enum { LAPS = 1000 };

int main(int argc, char **argv) {
  int rank, ranks, token = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
  MPI_Barrier(MPI_COMM_WORLD);
  double start = MPI_Wtime();
  for (int lap = 0; lap < LAPS; lap++) {
    if (rank > 0) MPI_Recv(&token, 1, MPI_INT, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    token++;
    MPI_Send(&token, 1, MPI_INT, next, 0, MPI_COMM_WORLD);
    if (rank == 0) MPI_Recv(&token, 1, MPI_INT, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
  if (rank == 0 && token != LAPS * ranks) MPI_Abort(MPI_COMM_WORLD, 1);
  if (rank == 0) printf("%.3f\n", MPI_Wtime() - start);
  return MPI_Finalize();
}
