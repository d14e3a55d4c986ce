/* Times collective writes and reads of a block-distributed 3-D array of doubles. It is written
 * against the MPI standard, and uses a file in the folder that TMPDIR names.
 *
 *   mpiexec -n RANKS files [EDGE]...
 *
 * Prints the yardstick's CSV, where a size is that of the whole array. Each figure is the median of
 * its rounds, each of which opens the file, sets a view, moves the array and closes the file:
 *
 *   write    to a new file, as far as the kernel's cache
 *   sync     the same, and on to the disk
 *   read     out of the kernel's cache; every element is checked
 *
 * After the slash, `blocks` divides all axes alike, and `columns` only the fastest. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { ROUNDS = 5 };
enum Test { WRITE, SYNC, READ, TESTS };
static const char *NAMES[] = {"write", "sync", "read"};

static int rank, ranks;
static char path[4096];

static int by_value(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The seconds that the slowest rank takes. */
static double once(enum Test test, MPI_Datatype place, double *own, int count) {
  MPI_File file;
  if (test == READ) memset(own, 0xff, count * sizeof *own);
  else if (rank == 0) unlink(path);
  MPI_Barrier(MPI_COMM_WORLD);
  double seconds = -MPI_Wtime();
  int mode = test == READ ? MPI_MODE_RDONLY : MPI_MODE_CREATE | MPI_MODE_WRONLY;
  MPI_File_open(MPI_COMM_WORLD, path, mode, MPI_INFO_NULL, &file);
  MPI_File_set_view(file, 0, MPI_DOUBLE, place, "native", MPI_INFO_NULL);
  if (test == READ) MPI_File_read_all(file, own, count, MPI_DOUBLE, MPI_STATUS_IGNORE);
  else MPI_File_write_all(file, own, count, MPI_DOUBLE, MPI_STATUS_IGNORE);
  if (test == SYNC) MPI_File_sync(file);
  MPI_File_close(&file);
  seconds += MPI_Wtime();
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

static void measure(int edge, int in_columns) {
  int grid[3] = {in_columns, in_columns, 0}, sizes[3] = {edge, edge, edge}, lens[3], starts[3];
  MPI_Dims_create(ranks, 3, grid);
  for (int axis = 2, rest = rank; axis >= 0; rest /= grid[axis--]) {
    starts[axis] = edge * (rest % grid[axis]) / grid[axis];
    lens[axis] = edge * (rest % grid[axis] + 1) / grid[axis] - starts[axis];
  }
  MPI_Datatype place;
  MPI_Type_create_subarray(3, sizes, lens, starts, MPI_ORDER_C, MPI_DOUBLE, &place);
  MPI_Type_commit(&place);
  int count = lens[0] * lens[1] * lens[2];
  double *own = malloc(count * sizeof *own), *back = malloc(count * sizeof *back), rounds[ROUNDS];
  if (!own || !back) MPI_Abort(MPI_COMM_WORLD, 1);
  for (int i = 0; i < count; i++) {
    long z = starts[0] + i / lens[2] / lens[1], y = starts[1] + i / lens[2] % lens[1];
    own[i] = (z * edge + y) * edge + starts[2] + i % lens[2];
  }
  long bytes = (long)sizeof *own * edge * edge * edge;
  for (enum Test test = WRITE; test < TESTS; test++) {
    for (int round = 0; round < ROUNDS; round++)
      rounds[round] = once(test, place, test == READ ? back : own, count);
    if (test == READ && memcmp(own, back, count * sizeof *own)) {
      fprintf(stderr, "files: rank %d has read back other bytes than it wrote\n", rank);
      MPI_Abort(MPI_COMM_WORLD, 1);
    }
    qsort(rounds, ROUNDS, sizeof *rounds, by_value);
    if (rank == 0)
      printf("%s/%s,host,%ld,%.4g,GB/s\n", NAMES[test], in_columns ? "columns" : "blocks", bytes,
             bytes / rounds[ROUNDS / 2] * 1e-9);
  }
  free(own), free(back), MPI_Type_free(&place);
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
  const char *folder = getenv("TMPDIR");
  snprintf(path, sizeof path, "%s/files-%d", folder ? folder : "/tmp", getpid());
  MPI_Bcast(path, sizeof path, MPI_CHAR, 0, MPI_COMM_WORLD);
  char *usual[] = {"64", "128", "256"}, **edges = argc > 1 ? argv + 1 : usual;
  for (int i = 0; i < (argc > 1 ? argc - 1 : 3); i++) {
    int edge = atoi(edges[i]);
    if (edge < ranks || edge > 1024) {
      if (rank == 0) fprintf(stderr, "files: an edge is a number from %d to 1024\n", ranks);
      return MPI_Finalize(), 2;
    }
    measure(edge, 0), measure(edge, 1);
  }
  if (rank == 0) unlink(path);
  return MPI_Finalize();
}
