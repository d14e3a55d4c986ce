/* Sends 8-byte messages to itself, for `ci/measure/instructions` to count the cost through the C ABI.
 * One rank never waits, so the count is the same on any machine under any load. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WINDOW = 64, TAG = 1 };

static int64_t out[WINDOW], in[WINDOW];

/* The library must buffer the message, as ours does. */
static void blocking(void) {
  for (int i = 0; i < WINDOW; i++) {
    MPI_Send(out + i, 8, MPI_BYTE, 0, TAG, MPI_COMM_WORLD);
    MPI_Recv(in + i, 8, MPI_BYTE, 0, TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
}

static void nonblocking(void) {
  MPI_Request requests[2 * WINDOW];
  for (int i = 0; i < WINDOW; i++)
    MPI_Irecv(in + i, 8, MPI_BYTE, 0, TAG, MPI_COMM_WORLD, requests + i);
  for (int i = 0; i < WINDOW; i++)
    MPI_Isend(out + i, 8, MPI_BYTE, 0, TAG, MPI_COMM_WORLD, requests + WINDOW + i);
  MPI_Waitall(2 * WINDOW, requests, MPI_STATUSES_IGNORE);
}

int main(int argc, char **argv) {
  long windows = argc == 3 ? atol(argv[2]) / WINDOW : 0;
  if (windows < 1 || (strcmp(argv[1], "blocking") && strcmp(argv[1], "nonblocking"))) {
    fprintf(stderr, "usage: instructions blocking|nonblocking MESSAGES, at least %d\n", WINDOW);
    return 2;
  }
  void (*form)(void) = strcmp(argv[1], "blocking") ? nonblocking : blocking;
  for (int i = 0; i < WINDOW; i++) out[i] = i + 1;
  MPI_Init(&argc, &argv);
  while (windows--) form();
  MPI_Finalize();
  if (!memcmp(in, out, sizeof in)) return 0;
  fprintf(stderr, "instructions: wrong payload\n");
  return 1;
}
