/* Transforms a plane wave with FFTW, which must give a single peak. */
#include <complex.h>
#include <fftw3-mpi.h>
#include <math.h>

enum { ROWS = 96, COLUMNS = 80, PEAK_ROW = 61, PEAK_COLUMN = 7 };

int main(void) {
    ptrdiff_t rows, first;
    int is_wrong = 0;
    MPI_Init(NULL, NULL);
    fftw_mpi_init();
    fftw_complex *data = fftw_alloc_complex(fftw_mpi_local_size_2d(ROWS, COLUMNS, MPI_COMM_WORLD,
                                                                   &rows, &first));
    fftw_plan plan = fftw_mpi_plan_dft_2d(ROWS, COLUMNS, data, data, MPI_COMM_WORLD, FFTW_FORWARD,
                                          FFTW_ESTIMATE);
    for (int i = 0; i < rows * COLUMNS; i++) {
        double turns = (double)PEAK_ROW * (first + i / COLUMNS) / ROWS +
                (double)PEAK_COLUMN * (i % COLUMNS) / COLUMNS;
        data[i] = cexp(2 * M_PI * I * turns);
    }
    fftw_execute(plan);
    for (int i = 0; i < rows * COLUMNS; i++) {
        int is_peak = first + i / COLUMNS == PEAK_ROW && i % COLUMNS == PEAK_COLUMN;
        is_wrong |= !(cabs(data[i] - is_peak * ROWS * COLUMNS) < 1e-7);
    }
    MPI_Finalize();
    return is_wrong || rows == ROWS;
}
