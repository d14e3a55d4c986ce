// Copies many rectangles in one launch. src/cuda/kernels/copy.rs mirrors `TILE` and the structs.

#include "signal.cuh"

// Bytes per block: four 16-byte words per thread keep enough loads in flight to fill the bus.
constexpr u32 TILE = 16384;
constexpr u32 WORDS_IN_FLIGHT = 4;

struct Rect {
  u8 *to;
  const u8 *from;
  u64 to_pitch, from_pitch;
  u32 width, height;
};

// Passed by value, so that a launch reads no descriptor over PCIe.
template <u32 CAPACITY> struct Batch {
  Signal signal;
  u64 count;
  u32 first_block[CAPACITY];
  Rect rects[CAPACITY];
};

// Everything in `tile` but its height is a multiple of the word size.
template <typename Word> __device__ __forceinline__ void copy_words(const Rect &tile) {
  u32 per_row = tile.width / sizeof(Word), words = per_row * tile.height;
#pragma unroll 1
  for (u32 first = threadIdx.x; first < words; first += THREADS * WORDS_IN_FLIGHT) {
    Word held[WORDS_IN_FLIGHT] = {};
    Word *to[WORDS_IN_FLIGHT];
#pragma unroll
    for (u32 i = 0; i < WORDS_IN_FLIGHT; i++) {
      u32 word = first + i * THREADS;
      u32 row = word < per_row ? 0 : word / per_row, column = word - row * per_row;
      to[i] = (Word *)(tile.to + row * tile.to_pitch) + column;
      if (word < words) held[i] = ((const Word *)(tile.from + row * tile.from_pitch))[column];
    }
#pragma unroll
    for (u32 i = 0; i < WORDS_IN_FLIGHT; i++)
      if (first + i * THREADS < words) *to[i] = held[i];
  }
}

// The largest word size that divides `bits`.
__device__ __forceinline__ u32 word_size(u32 bits) {
  bits |= 16;
  return bits & -bits;
}

// A tile is a part of one long row, or as many short rows as fit. False if there is no such tile.
__device__ __forceinline__ bool copy_tile(Rect tile, u32 index) {
  u32 tiles_per_row = (tile.width + TILE - 1) / TILE, rows_per_tile = max(TILE / tile.width, 1u);
  u32 row = index / tiles_per_row * rows_per_tile, offset = index % tiles_per_row * TILE;
  if (row >= tile.height) return false;
  tile.to += row * tile.to_pitch + offset;
  tile.from += row * tile.from_pitch + offset;
  tile.width = min(tile.width - offset, TILE);
  tile.height = min(tile.height - row, rows_per_tile);

  u32 to = (u64)tile.to, from = (u64)tile.from;
  u32 size = word_size(to | from | tile.width | tile.to_pitch | tile.from_pitch);
  if (tile.height == 1) {
    // Ends that are equally far from a word's start need bytes only for their head and tail.
    size = word_size(to ^ from);
    u32 head = min(tile.width, -to & (size - 1));
    u32 body = (tile.width - head) & -size;
    u32 byte = threadIdx.x < head ? threadIdx.x : threadIdx.x + body;
    if (byte < tile.width) tile.to[byte] = tile.from[byte];
    tile.to += head;
    tile.from += head;
    tile.width = body;
    if (body == 0) return true;
  }
  if (size == 16) copy_words<uint4>(tile);
  else if (size == 8) copy_words<u64>(tile);
  else if (size == 4) copy_words<u32>(tile);
  else copy_words<u8>(tile);
  return true;
}

template <u32 CAPACITY> __device__ __forceinline__ void copy_batch(const Batch<CAPACITY> &batch) {
  u32 index = 0;
#pragma unroll 1
  for (u32 step = CAPACITY / 2; step > 0; step /= 2)
    if (index + step < batch.count && batch.first_block[index + step] <= blockIdx.x) index += step;
  if (!is_cancelled(batch.signal)) copy_tile(batch.rects[index], blockIdx.x - batch.first_block[index]);
  finish(batch.signal);
}

// A launch takes longer the more parameter bytes it has, hence two sizes. Below 8, the compiler
// would copy the batch to the stack of every thread.
extern "C" __global__ void __launch_bounds__(THREADS) copy_few(const Batch<8> batch) {
  copy_batch(batch);
}

extern "C" __global__ void __launch_bounds__(THREADS) copy_many(const Batch<64> batch) {
  copy_batch(batch);
}

struct Table {
  Signal signal;
  const Rect *rects;
};

// One block for each small rectangle of a table in mapped host memory.
extern "C" __global__ void __launch_bounds__(THREADS) copy_table(const Table table) {
  __shared__ Rect rect;
  if (!is_cancelled(table.signal)) {
    if (threadIdx.x == 0) rect = table.rects[blockIdx.x];
    __syncthreads();
#pragma unroll 1
    for (u32 index = 0; copy_tile(rect, index); index++) {}
  }
  finish(table.signal);
}

constexpr u32 MOST_LINES = 64;

// Copies that the CPU lists after the launch has been queued, in mapped host memory.
struct List {
  u64 count;
  struct {
    u64 to, from, len;
  } lines[MOST_LINES];
};

constexpr u32 LIST_WORDS = sizeof(List) / sizeof(u64);
static_assert(LIST_WORDS <= THREADS, "a block reads a list at once");

// `stamp` is unique among launches, and never 0 or all ones.
struct Listed {
  const volatile List *list;
  u64 stamp;
};

// Blocks that all read one line over the bus wait for each other, so they read a copy in the GPU.
// Another stream's launch may take that copy's place, which its stamp then shows.
constexpr u32 KEPT_LISTS = 32;
constexpr u64 BEING_WRITTEN = ~0ull;
__device__ volatile struct {
  u64 stamp, words[LIST_WORDS];
} kept_lists[KEPT_LISTS];

extern "C" __global__ void __launch_bounds__(THREADS) fetch_list(Listed listed) {
  auto &kept = kept_lists[listed.stamp % KEPT_LISTS];
  bool is_taken = threadIdx.x == 0 && atomicExch((u64 *)&kept.stamp, BEING_WRITTEN) == BEING_WRITTEN;
  __threadfence();
  if (__syncthreads_or(is_taken)) return;
  if (threadIdx.x < LIST_WORDS) kept.words[threadIdx.x] = (&listed.list->count)[threadIdx.x];
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) kept.stamp = listed.stamp;
}

// The blocks share out the tiles of each line.
extern "C" __global__ void __launch_bounds__(THREADS) copy_list(Listed listed) {
  __shared__ u64 words[LIST_WORDS];
  auto &kept = kept_lists[listed.stamp % KEPT_LISTS];
  if (threadIdx.x < LIST_WORDS) words[threadIdx.x] = kept.words[threadIdx.x];
  __threadfence();
  if (__syncthreads_or(kept.stamp != listed.stamp)) {
    const volatile u64 *source = &listed.list->count;
    // One trip over the bus serves a list of one line.
    if (threadIdx.x < 4) words[threadIdx.x] = source[threadIdx.x];
    __syncthreads();
    if (threadIdx.x >= 4 && threadIdx.x <= 3 * words[0]) words[threadIdx.x] = source[threadIdx.x];
    __syncthreads();
  }
  u32 count = words[0];
#pragma unroll 1
  for (u32 line = 0; line < count; line++) {
    const u64 *own = words + 1 + 3 * line;
    Rect rect = {(u8 *)own[0], (const u8 *)own[1], 0, 0, (u32)own[2], 1};
    u32 first = (blockIdx.x + line * (gridDim.x / count)) % gridDim.x;
#pragma unroll 1
    for (u32 index = first; copy_tile(rect, index); index += gridDim.x) {}
  }
}
