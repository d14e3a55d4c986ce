// The tile operations of `cholesky`. Tiles are stored row by row.

// Replaces a tile by its lower triangular factor, a column at a time. One block.
extern "C" __global__ void factor(float *tile, unsigned len) {
    for (unsigned j = 0; j < len; j++) {
        for (unsigned i = j + threadIdx.x; i < len; i += blockDim.x) {
            float sum = 0;
            for (unsigned k = 0; k < j; k++) sum += tile[i * len + k] * tile[j * len + k];
            tile[i * len + j] -= sum;
        }
        __syncthreads();
        float pivot = sqrtf(tile[j * len + j]);
        __syncthreads();
        for (unsigned i = threadIdx.x; i < len; i += blockDim.x) {
            float &element = tile[i * len + j];
            element = i < j ? 0 : i == j ? pivot : element / pivot;
        }
        __syncthreads();
    }
}

// Multiplies a tile by the inverse of the transpose of `diagonal`. One block for each row.
extern "C" __global__ void solve(float *tile, const float *diagonal, unsigned columns) {
    float *row = tile + blockIdx.x * columns;
    for (unsigned j = 0; j < columns; j++) {
        float solved = row[j] / diagonal[j * columns + j];
        __syncthreads();
        for (unsigned k = j + threadIdx.x; k < columns; k += blockDim.x) {
            row[k] = k == j ? solved : row[k] - solved * diagonal[k * columns + j];
        }
        __syncthreads();
    }
}

constexpr unsigned SIDE = 16;

// Subtracts `left` times the transpose of `right`. One thread for each element, in square blocks.
extern "C" __global__ void update(float *tile, const float *left, const float *right,
                                  unsigned rows, unsigned columns, unsigned depth) {
    // The extra column spreads a warp's reads over the banks.
    __shared__ float lefts[SIDE][SIDE + 1], rights[SIDE][SIDE + 1];
    unsigned x = threadIdx.x, y = threadIdx.y;
    unsigned i = blockIdx.y * SIDE + y, j = blockIdx.x * SIDE + x, right_row = blockIdx.x * SIDE + y;
    float sum = 0;
    for (unsigned start = 0; start < depth; start += SIDE) {
        unsigned k = start + x;
        lefts[y][x] = i < rows && k < depth ? left[i * depth + k] : 0;
        rights[y][x] = right_row < columns && k < depth ? right[right_row * depth + k] : 0;
        __syncthreads();
        for (unsigned n = 0; n < SIDE; n++) sum += lefts[y][n] * rights[x][n];
        __syncthreads();
    }
    if (i < rows && j < columns) tile[i * columns + j] -= sum;
}
