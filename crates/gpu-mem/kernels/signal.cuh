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
  u16 counter;
  // The two words after the flag then say which launch has started, and whether to do nothing.
  u16 is_cancellable;
};

__device__ u32 finished_blocks[COUNTERS];

enum Verdict : u32 { UNASKED, ASKING, GO_ON, CANCELLED };
__device__ u32 verdicts[COUNTERS];

// The first block to run says so and then reads the CPU's word, as the CPU writes that word and then
// reads this one. So the CPU either stops the launch, or knows that it has a multiprocessor.
__device__ __forceinline__ bool is_cancelled(const Signal &signal) {
  if (!signal.is_cancellable) return false;
  u32 *verdict = &verdicts[signal.counter], found = UNASKED;
  if (threadIdx.x == 0) {
    if (atomicCAS(verdict, UNASKED, ASKING) == UNASKED) {
      signal.flag[1] = signal.value;
      __threadfence_system();
      atomicExch(verdict, signal.flag[2] ? CANCELLED : GO_ON);
    }
    while ((found = *(volatile u32 *)verdict) == ASKING) {}
  }
  return __syncthreads_or(found == CANCELLED);
}

// The last block to get here has seen every other's fence, and publishes for all of them.
__device__ __forceinline__ void finish(const Signal &signal) {
  __syncthreads();
  if (threadIdx.x != 0 || !signal.flag) return;
  if (gridDim.x > 1) {
    __threadfence();
    if (atomicInc(&finished_blocks[signal.counter], gridDim.x - 1) != gridDim.x - 1) return;
  }
  if (signal.is_cancellable) verdicts[signal.counter] = UNASKED;
  __threadfence_system();
  *signal.flag = signal.value;
}
