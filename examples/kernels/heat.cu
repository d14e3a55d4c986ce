// One time step of `heat`.

// Both grids have a ghost row, then `cells` cells, then another ghost row.
extern "C" __global__ void diffuse(float *next, const float *now, unsigned width, unsigned cells) {
    unsigned cell = blockIdx.x * blockDim.x + threadIdx.x;
    if (cell >= cells) return;
    unsigned at = cell + width, x = cell % width;
    float left = now[x == 0 ? at + width - 1 : at - 1];
    float right = now[x + 1 == width ? at + 1 - width : at + 1];
    // The product comes last, so nothing can be fused and the CPU rounds the same way.
    next[at] = 0.2f * (now[at] + ((left + right) + (now[at - width] + now[at + width])));
}
