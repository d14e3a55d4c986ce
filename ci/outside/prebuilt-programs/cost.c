/* Prints the nanoseconds of three operations on 8 bytes, where an ABI's translation costs the most. */
#include <mpi.h>
#include <stdio.h>

enum { WINDOW = 64 };
static int rank;
static double data[WINDOW];

static void ping_pong(void) {
    for (int i = 0; i < WINDOW; i++) {
        if (i % 2 == rank) MPI_Send(data, 1, MPI_DOUBLE, !rank, 0, MPI_COMM_WORLD);
        else MPI_Recv(data, 1, MPI_DOUBLE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
}

static void stream(void) {
    MPI_Request requests[WINDOW];
    MPI_Status statuses[WINDOW];
    for (int i = 0; i < WINDOW; i++) {
        if (rank == 0) MPI_Isend(data + i, 1, MPI_DOUBLE, 1, 0, MPI_COMM_WORLD, requests + i);
        else MPI_Irecv(data + i, 1, MPI_DOUBLE, 0, 0, MPI_COMM_WORLD, requests + i);
    }
    MPI_Waitall(WINDOW, requests, statuses);
    MPI_Barrier(MPI_COMM_WORLD);
}

static void allreduce(void) {
    for (int i = 0; i < WINDOW; i++) MPI_Allreduce(MPI_IN_PLACE, data, 1, MPI_DOUBLE, MPI_SUM,
                                                   MPI_COMM_WORLD);
}

/* The first tenth warms up. */
static void measure(const char *name, void (*window)(void)) {
    enum { REPEATS = 2000 };
    for (int i = 0; i < REPEATS / 10; i++) window();
    double start = MPI_Wtime();
    for (int i = 0; i < REPEATS; i++) window();
    if (rank == 0) printf("%s %.2f\n", name, (MPI_Wtime() - start) * 1e9 / REPEATS / WINDOW);
}

int main(void) {
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    measure("ping-pong", ping_pong), measure("stream", stream), measure("allreduce", allreduce);
    return MPI_Finalize();
}
