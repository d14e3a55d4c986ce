// Kernels that communicate, and one that fills the GPU. Regenerate kernels.ptx with build-ptx.

#include "../../../../crates/rankwire/include/rankwire.cuh"

typedef unsigned long long u64;

// Two ranks pass a count to and fro. `own` is this rank's part of the window.
extern "C" __global__ void ping_pong(rankwire_window window, volatile u64 *own, u64 first, u64 rounds,
                                     u64 *faults) {
  __shared__ u64 count;
  for (u64 round = first + 1; round <= first + rounds; round++) {
    count = round;
    if (window.rank == 0) *faults += rankwire_put_signal(window, 1, 0, &count, 8);
    if (rankwire_wait_signals(window, round) != RANKWIRE_OK || own[0] != round) ++*faults;
    if (window.rank == 1) *faults += rankwire_put_signal(window, 0, 0, &count, 8);
  }
}

// Each block puts its share of `source` to the next rank, and then adds up all that has come.
extern "C" __global__ void shift(rankwire_window window, const unsigned *own, const unsigned *source,
                                 u64 share, u64 *sum) {
  int next = (window.rank + 1) % window.size;
  u64 start = blockIdx.x * share;
  bool is_refused = rankwire_put_signal(window, window.size, 0, source, 4) == RANKWIRE_OUTSIDE &&
                    rankwire_put_signal(window, next, 4 * share * gridDim.x, source, 4) == RANKWIRE_OUTSIDE;
  rankwire_put_signal_block(window, next, 4 * start, source + start, 4 * share);
  if (threadIdx.x == 0) rankwire_wait_signals(window, gridDim.x);
  __syncthreads();
  for (u64 i = threadIdx.x; i < share && is_refused; i += blockDim.x) atomicAdd(sum, (u64)own[start + i]);
}

// Each block fills a partition. The last first waits until `hold` is not 0.
extern "C" __global__ void produce(rankwire_partitions partitions, unsigned *data, u64 len,
                                   unsigned base, const volatile unsigned *hold) {
  while (blockIdx.x == gridDim.x - 1 && !*hold) {}
  for (u64 i = threadIdx.x; i < len; i += blockDim.x) data[blockIdx.x * len + i] = base + blockIdx.x;
  __syncthreads();
  if (threadIdx.x == 0) rankwire_pready(partitions, blockIdx.x);
}

// Holds its multiprocessors until `word` is not 0, or for some seconds, after which it sets `gave_up`.
extern "C" __global__ void occupy(const volatile unsigned *word, volatile unsigned *gave_up) {
  for (long long start = clock64(); !*word && !*gave_up;)
    if (clock64() - start > 8000000000) *gave_up = 1;
}

// The example in docs/kernels.md.

// Passes a row to the next rank, and waits for the previous rank's.
__global__ void shift(rankwire_window window, const float *row, int len, int step) {
  int next = (window.rank + 1) % window.size;
  rankwire_put_signal_block(window, next, 0, row, len * sizeof(float));
  if (threadIdx.x == 0) rankwire_wait_signals(window, step + 1);
  __syncthreads();
}
