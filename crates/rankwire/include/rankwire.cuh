/* Lets a running CUDA kernel put into rankwire's windows, wait for such puts, and mark the
 * partitions of a send as ready. It includes nothing, so it serves nvcc and NVRTC alike. A C
 * compiler sees only the two handles, which are passed to kernels by value.
 *
 * src/kernel/window.rs and src/kernel/partitions.rs mirror the structs. */
#ifndef RANKWIRE_CUH
#define RANKWIRE_CUH

/* From MPIX_Win_for_kernels, or Window::for_kernels. Only `rank` and `size` are for you to read. */
typedef struct {
  int rank, size;
  struct rankwire_part *parts;
  /* This rank's counts of signals: first from its own context, then from each rank of its node. */
  unsigned long long *signals;
  unsigned long long *tickets;
  struct rankwire_relay *relay;
  unsigned counters, is_relayed;
} rankwire_window;

/* From MPIX_Psend_for_kernels, or Departures::for_kernels. */
typedef struct {
  volatile unsigned *ready;
  unsigned long long count;
} rankwire_partitions;

#ifdef __CUDACC__

enum rankwire_status {
  RANKWIRE_OK,
  /* There is no such rank, range or partition, and nothing was done. */
  RANKWIRE_OUTSIDE,
  /* A rank has died, or this one has freed the window or finalized. */
  RANKWIRE_FAILED,
};

struct rankwire_part {
  char *base;
  unsigned long long bytes;
  /* Null if the host relays to it. */
  unsigned long long *signals;
  /* Another GPU may take no atomics, so one thread at a time stores the count there. */
  unsigned long long sent;
  unsigned lock, is_in_context;
};

enum { RANKWIRE_SLOTS = 32, RANKWIRE_SLOT_BYTES = 32 << 10 };

struct rankwire_slot {
  unsigned long long ticket, unused;
  int target;
  unsigned is_signal;
  unsigned long long offset, bytes, padding[3];
  char data[RANKWIRE_SLOT_BYTES];
};

/* Pinned host memory. */
struct rankwire_relay {
  unsigned long long has_failed, signals, sent, padding[5];
  rankwire_slot slots[RANKWIRE_SLOTS];
};

namespace rankwire_detail {

typedef unsigned long long u64;

__device__ inline u64 load(const u64 *word) { return *(const volatile u64 *)word; }
__device__ inline void store(u64 *word, u64 value) { *(volatile u64 *)word = value; }

/* The threads that make one put together: one alone, or all of a block. */
template <bool IS_BLOCK> struct team {
  static __device__ unsigned size() { return IS_BLOCK ? blockDim.x * blockDim.y * blockDim.z : 1; }
  static __device__ unsigned rank() {
    return IS_BLOCK ? threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z) : 0;
  }
  static __device__ void meet() {
    if (IS_BLOCK) __syncthreads();
  }
  /* The first thread's value, in all. */
  static __device__ u64 share(u64 value) {
    if (!IS_BLOCK) return value;
    __shared__ u64 shared;
    meet();
    if (rank() == 0) shared = value;
    meet();
    return shared;
  }
};

template <typename Word, typename Team>
__device__ inline void copy_words(void *to, const void *from, u64 bytes) {
  for (u64 i = Team::rank(); i < bytes / sizeof(Word); i += Team::size())
    ((Word *)to)[i] = ((const Word *)from)[i];
}

template <typename Team> __device__ inline void copy(void *to, const void *from, u64 bytes) {
  u64 bits = (u64)to | (u64)from | bytes;
  if (bits % 16 == 0) copy_words<uint4, Team>(to, from, bytes);
  else if (bits % 8 == 0) copy_words<u64, Team>(to, from, bytes);
  else if (bits % 4 == 0) copy_words<unsigned, Team>(to, from, bytes);
  else copy_words<char, Team>(to, from, bytes);
  Team::meet();
}

__device__ inline void signal(rankwire_part *part, u64 *signals, bool is_in_context) {
  if (is_in_context) {
    __threadfence();
    atomicAdd(signals, 1ull);
    return;
  }
  __threadfence_system();
  /* The lock is given back inside the loop, which old GPUs run in step. */
  for (bool is_done = false; !is_done;) {
    if (atomicExch(&part->lock, 1u) != 0) continue;
    __threadfence();
    u64 sent = load(&part->sent) + 1;
    store(&part->sent, sent);
    store(signals, sent);
    __threadfence_system();
    atomicExch(&part->lock, 0u);
    is_done = true;
  }
}

/* The host sends the slots in the order of their tickets. */
template <typename Team>
__device__ inline rankwire_status relay(const rankwire_window &window, int target, u64 offset,
                                        const char *source, u64 bytes) {
  do {
    u64 ticket = 0, length = bytes < RANKWIRE_SLOT_BYTES ? bytes : (u64)RANKWIRE_SLOT_BYTES;
    if (Team::rank() == 0) {
      ticket = atomicAdd(window.tickets, 1ull) + 1;
      while (ticket && ticket > load(&window.relay->sent) + RANKWIRE_SLOTS)
        if (load(&window.relay->has_failed)) ticket = 0;
    }
    if (!(ticket = Team::share(ticket))) return RANKWIRE_FAILED;
    rankwire_slot *slot = &window.relay->slots[(ticket - 1) % RANKWIRE_SLOTS];
    copy<Team>(slot->data, source, length);
    if (Team::rank() == 0) {
      slot->target = target, slot->is_signal = length == bytes;
      slot->offset = offset, slot->bytes = length;
      __threadfence_system();
      store(&slot->ticket, ticket);
    }
    source += length, offset += length, bytes -= length;
  } while (bytes > 0);
  return RANKWIRE_OK;
}

template <typename Team>
__device__ inline rankwire_status put(const rankwire_window &window, int target, u64 offset,
                                      const void *source, u64 bytes) {
  if (target < 0 || target >= window.size) return RANKWIRE_OUTSIDE;
  const rankwire_part part = window.parts[target];
  if (offset > part.bytes || bytes > part.bytes - offset) return RANKWIRE_OUTSIDE;
  Team::meet();
  if (!part.signals) return relay<Team>(window, target, offset, (const char *)source, bytes);
  copy<Team>(part.base + offset, source, bytes);
  if (Team::rank() == 0) signal(window.parts + target, part.signals, part.is_in_context);
  return RANKWIRE_OK;
}

} /* namespace rankwire_detail */

/* Copies `bytes` to `offset` bytes into a rank's part of the window, and then adds one to that
 * rank's count of signals. The source is free on return. One thread calls it. */
__device__ inline rankwire_status rankwire_put_signal(const rankwire_window &window, int target,
                                                      unsigned long long offset, const void *source,
                                                      unsigned long long bytes) {
  return rankwire_detail::put<rankwire_detail::team<false> >(window, target, offset, source, bytes);
}

/* The same, as one put that every thread of a block calls with the same arguments. */
__device__ inline rankwire_status rankwire_put_signal_block(const rankwire_window &window,
                                                            int target, unsigned long long offset,
                                                            const void *source,
                                                            unsigned long long bytes) {
  return rankwire_detail::put<rankwire_detail::team<true> >(window, target, offset, source, bytes);
}

/* Waits until this rank has had `count` signals from kernels in all. The calling thread then sees
 * their data, and so does its block after a __syncthreads(). */
__device__ inline rankwire_status rankwire_wait_signals(const rankwire_window &window,
                                                        unsigned long long count) {
  using rankwire_detail::load;
  for (unsigned polls = 1;; polls++) {
    unsigned long long came = window.is_relayed ? load(&window.relay->signals) : 0;
    for (unsigned i = 0; i < window.counters; i++) came += load(window.signals + i);
    if (came >= count) break;
    if (polls % 1024 == 0 && load(&window.relay->has_failed)) return RANKWIRE_FAILED;
  }
  if (window.counters > 1 || window.is_relayed) __threadfence_system();
  else __threadfence();
  return RANKWIRE_OK;
}

/* Marks a partition as ready, once in each round. One thread calls it, after a __syncthreads() with
 * any others that have written the partition. */
__device__ inline rankwire_status rankwire_pready(const rankwire_partitions &partitions,
                                                  unsigned long long index) {
  if (index >= partitions.count) return RANKWIRE_OUTSIDE;
  __threadfence_system();
  partitions.ready[index] = 1;
  return RANKWIRE_OK;
}

#endif
#endif
