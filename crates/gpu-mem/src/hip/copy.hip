// Copies a table of rectangles, one for each block of threads. kernel.rs fills the table.

struct Tile {
  unsigned long long to, from, to_pitch, from_pitch;
  unsigned width, height;
};

struct alignas(16) Wide {
  unsigned long long low, high;
};

template <typename Unit> __device__ void copy_tile(const Tile &tile) {
  unsigned per_row = tile.width / sizeof(Unit);
  for (unsigned index = threadIdx.x; index < per_row * tile.height; index += blockDim.x) {
    unsigned row = index / per_row, column = index % per_row;
    ((Unit *)(tile.to + row * tile.to_pitch))[column] =
        ((const Unit *)(tile.from + row * tile.from_pitch))[column];
  }
}

extern "C" __global__ void copy_tiles(const Tile *tiles, unsigned long long count) {
  for (unsigned long long index = blockIdx.x; index < count; index += gridDim.x) {
    Tile tile = tiles[index];
    unsigned long long bits = tile.to | tile.from | tile.to_pitch | tile.from_pitch | tile.width;
    if (bits % sizeof(Wide) == 0)
      copy_tile<Wide>(tile);
    else if (bits % sizeof(unsigned) == 0)
      copy_tile<unsigned>(tile);
    else
      copy_tile<unsigned char>(tile);
  }
}
