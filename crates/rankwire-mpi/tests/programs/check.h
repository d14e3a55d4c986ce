/* What the test programs share. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifndef WORLD
#define WORLD MPI_COMM_WORLD
#endif
#define CHECK(holds) \
    ((holds) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #holds), exit(1)))

static int rank, size, next, previous;

static inline void find_place(void) {
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    next = (rank + 1) % size;
    previous = (rank + size - 1) % size;
}

static inline void start(int level) {
    int provided;
    MPI_Init_thread(NULL, NULL, level, &provided);
    CHECK(provided == level);
    find_place();
}

static inline int class_of(int code) {
    MPI_Error_class(code, &code);
    return code;
}
