// Runs the source of gpu-mem's copy kernel on the CPU, one thread after another.

#include <stdlib.h>
#include <string.h>

#define __global__
#define __device__
static struct { unsigned x; } threadIdx, blockIdx, blockDim = {8}, gridDim = {2};

#include "../../../crates/gpu-mem/src/hip/copy.hip"

static_assert(sizeof(Tile) == 40, "as in kernel.rs");

enum { TILES = 5, ROOM = 1024 };
alignas(16) static unsigned char source[TILES][ROOM], target[TILES][ROOM], expected[TILES][ROOM];

int main() {
  const unsigned units[] = {1, 4, 16};
  for (int round = 0; round < 2000; round++) {
    Tile tiles[TILES];
    for (int at = 0; at < TILES; at++) {
      // Mostly aligned, so that each field in turn is the one that is not.
      unsigned unit = units[rand() % 3];
      auto some = [&] { return rand() % 4 * (rand() % 6 ? unit : 1); };
      unsigned width = unit + some(), height = 1 + rand() % 7, to = some(), from = some();
      unsigned to_pitch = width + some(), from_pitch = width + some();
      for (unsigned char &byte : source[at]) byte = rand();
      for (unsigned row = 0; row < height; row++)
        memcpy(expected[at] + to + row * to_pitch, source[at] + from + row * from_pitch, width);
      tiles[at] = {(size_t)target[at] + to, (size_t)source[at] + from, to_pitch, from_pitch, width, height};
    }
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
      for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) copy_tiles(tiles, TILES);
    if (memcmp(target, expected, sizeof target)) return 1;
  }
}
