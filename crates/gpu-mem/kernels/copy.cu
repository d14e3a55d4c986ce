// Makes many device-to-device copies in one launch, then sets a flag in mapped host memory.
// `build-ptx` turns this into copy.ptx. src/cuda/kernel.rs mirrors the constants and `Batch`.

constexpr unsigned THREADS = 256;
// Bytes per block: four 16-byte words per thread keep enough loads in flight to fill the bus.
constexpr unsigned TILE = 16384;
constexpr unsigned WORDS_IN_FLIGHT = 4;

struct Run {
  char *to;
  const char *from;
  unsigned long long len;
};

// Passed by value, so that a launch reads no descriptor over PCIe.
template <unsigned CAPACITY> struct Batch {
  volatile unsigned *flag;
  unsigned flag_value;
  unsigned count;
  unsigned first_block[CAPACITY];
  Run runs[CAPACITY];
};

// Launches of one module share a stream, so they never count at the same time.
__device__ unsigned finished_blocks;

// `to` and `from` are equally far from a multiple of the word size.
template <typename Word>
__device__ __forceinline__ void copy_tile(char *to, const char *from, unsigned len) {
  unsigned head = min(len, (unsigned)(-(unsigned long long)to % sizeof(Word)));
  unsigned words = (len - head) / sizeof(Word);
  unsigned tail = head + words * sizeof(Word);
  Word *to_words = (Word *)(to + head);
  const Word *from_words = (const Word *)(from + head);

#pragma unroll 1
  for (unsigned first = threadIdx.x; first < words; first += THREADS * WORDS_IN_FLIGHT) {
    Word held[WORDS_IN_FLIGHT] = {};
#pragma unroll
    for (unsigned i = 0; i < WORDS_IN_FLIGHT; i++)
      if (first + i * THREADS < words) held[i] = from_words[first + i * THREADS];
#pragma unroll
    for (unsigned i = 0; i < WORDS_IN_FLIGHT; i++)
      if (first + i * THREADS < words) to_words[first + i * THREADS] = held[i];
  }
  if (threadIdx.x < head) to[threadIdx.x] = from[threadIdx.x];
  if (tail + threadIdx.x < len) to[tail + threadIdx.x] = from[tail + threadIdx.x];
}

template <unsigned CAPACITY>
__device__ __forceinline__ void copy_batch(const Batch<CAPACITY> &batch) {
  unsigned index = 0;
#pragma unroll 1
  for (unsigned step = CAPACITY / 2; step > 0; step /= 2)
    if (index + step < batch.count && batch.first_block[index + step] <= blockIdx.x) index += step;

  unsigned long long offset = (unsigned long long)(blockIdx.x - batch.first_block[index]) * TILE;
  char *to = batch.runs[index].to + offset;
  const char *from = batch.runs[index].from + offset;
  unsigned len = min(batch.runs[index].len - offset, (unsigned long long)TILE);
  unsigned skew = (unsigned long long)to ^ (unsigned long long)from;
  if (skew % 16 == 0) copy_tile<uint4>(to, from, len);
  else if (skew % 4 == 0) copy_tile<unsigned>(to, from, len);
  else copy_tile<unsigned char>(to, from, len);

  // The last block to get here has seen every other's fence, and publishes for all of them.
  __syncthreads();
  if (threadIdx.x != 0) return;
  if (gridDim.x > 1) {
    __threadfence();
    if (atomicInc(&finished_blocks, gridDim.x - 1) != gridDim.x - 1) return;
  }
  __threadfence_system();
  *batch.flag = batch.flag_value;
}

// A launch takes longer the more parameter bytes it has, hence two sizes. Below 8, the compiler
// would copy the batch to the stack of every thread.
extern "C" __global__ void __launch_bounds__(THREADS) copy_few(const Batch<8> batch) {
  copy_batch(batch);
}

extern "C" __global__ void __launch_bounds__(THREADS) copy_many(const Batch<128> batch) {
  copy_batch(batch);
}
