// The linear algebra of `cg`. Each thread takes every so-many-th element.

static __device__ size_t thread() { return blockIdx.x * blockDim.x + threadIdx.x; }
static __device__ size_t threads() { return gridDim.x * blockDim.x; }

extern "C" __global__ void multiply(double *y, const size_t *starts, const size_t *columns,
                                    const double *values, const double *x, size_t rows) {
    for (size_t row = thread(); row < rows; row += threads()) {
        double sum = 0;
        for (size_t at = starts[row]; at < starts[row + 1]; at++) sum += values[at] * x[columns[at]];
        y[row] = sum;
    }
}

extern "C" __global__ void combine(double *y, double a, const double *x, double b, size_t len) {
    for (size_t i = thread(); i < len; i += threads()) y[i] = a * x[i] + b * y[i];
}

// The host adds the threads' sums in a fixed order, so every run gives the same bits.
extern "C" __global__ void inner(double *sums, const double *x, const double *y, size_t len) {
    double sum = 0;
    for (size_t i = thread(); i < len; i += threads()) sum += x[i] * y[i];
    sums[thread()] = sum;
}
