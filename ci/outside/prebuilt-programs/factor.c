/* Solves a dense system with ScaLAPACK on a 2 by 2 grid of ranks. Its answer is 0, 1, 2 and so on. */
#include <math.h>
#include <mpi.h>

void Cblacs_get(int, int, int *), Cblacs_gridinit(int *, char *, int, int);
void Cblacs_gridinfo(int, int *, int *, int *, int *);
void pdgesv_(int *, int *, double *, int *, int *, int *, int *, double *, int *, int *, int *, int *);

enum { N = 256, BLOCK = 16, HALF = N / 2 };

/* The large elements lie off the diagonal, so that rows are swapped between ranks. */
static double element(int i, int j) { return sin(i * 3 + j * j) + (i + j == N - 1) * N; }

static int global(int local, int place) { return (local / BLOCK * 2 + place) * BLOCK + local % BLOCK; }

int main(void) {
    static double matrix[HALF][HALF], vector[HALF];
    int grid, unused, row, column, pivots[HALF + BLOCK], n = N, one = 1, is_wrong;
    MPI_Init(0, 0);
    Cblacs_get(0, 0, &grid);
    Cblacs_gridinit(&grid, "Row", 2, 2);
    Cblacs_gridinfo(grid, &unused, &unused, &row, &column);
    for (int i = 0; i < HALF; i++) {
        for (int j = 0; j < HALF; j++) matrix[j][i] = element(global(i, row), global(j, column));
        for (int j = 0; j < N; j++) vector[i] += element(global(i, row), j) * j;
    }
    int of_matrix[] = {1, grid, N, N, BLOCK, BLOCK, 0, 0, HALF}, of_vector[] = {1, grid, N, 1,
            BLOCK, BLOCK, 0, 0, HALF};
    pdgesv_(&n, &one, *matrix, &one, &one, of_matrix, pivots, vector, &one, &one, of_vector, &is_wrong);
    for (int i = 0; column == 0 && i < HALF; i++) is_wrong |= !(fabs(vector[i] - global(i,
            row)) < 1e-8);
    MPI_Finalize();
    return is_wrong != 0;
}
