// Lets a kernel set a flag in mapped host memory as it ends. src/cuda/kernels/mod.rs mirrors this.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

constexpr u32 THREADS = 256;
constexpr u32 COUNTERS = 1024;

struct Signal {
  // Null if nothing is to be set.
  volatile u32 *flag;
  u32 value;
  // Launches that share a counter share a stream, so they never count at the same time.
  u32 counter;
};

__device__ u32 finished_blocks[COUNTERS];

// The last block to get here has seen every other's fence, and publishes for all of them.
__device__ __forceinline__ void finish(const Signal &signal) {
  __syncthreads();
  if (threadIdx.x != 0 || !signal.flag) return;
  if (gridDim.x > 1) {
    __threadfence();
    if (atomicInc(&finished_blocks[signal.counter], gridDim.x - 1) != gridDim.x - 1) return;
  }
  __threadfence_system();
  *signal.flag = signal.value;
}
