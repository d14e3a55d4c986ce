// Computes to[i] = left[i] op right[i]. src/reduction.rs has the enums and says what they mean.
//
// One kernel serves every type and operation, which keeps the driver's compile time short. It
// waits for memory either way.

#include "signal.cuh"

enum Element : u32 { I8, I16, I32, I64, U8, U16, U32, U64, F16, Bf16, F32, F64 };
enum Operation : u32 { Sum, Product, Min, Max, BitAnd, BitOr, BitXor, LogicalAnd, LogicalOr, LogicalXor };

struct Reduction {
  Signal signal;
  u8 *to;
  const u8 *left, *right;
  u64 len;
  Element element;
  Operation operation;
};

// Applies `combine` to each pair of `Lane`s in two words.
template <typename Lane, typename Combine>
__device__ __forceinline__ u64 lanes(u64 left, u64 right, Combine combine) {
  u64 result = 0;
#pragma unroll
  for (u32 shift = 0; shift < 64; shift += 8 * sizeof(Lane))
    result |= (u64)(Lane)combine((Lane)(left >> shift), (Lane)(right >> shift)) << shift;
  return result;
}

template <typename Lane>
__device__ __forceinline__ u64 integers(u64 left, u64 right, Operation operation, bool is_signed) {
  constexpr u64 TOP_BITS = ~0ull / (Lane)~0ull << (8 * sizeof(Lane) - 1);
  if (operation == Sum) return ((left & ~TOP_BITS) + (right & ~TOP_BITS)) ^ ((left ^ right) & TOP_BITS);
  if (operation == Product) return lanes<Lane>(left, right, [](Lane a, Lane b) { return 1u * a * b; });
  if (operation == Min || operation == Max) {
    // Flipping the sign bit orders signed values as unsigned, and flipping all reverses the order.
    u64 flip = (is_signed ? TOP_BITS : 0) ^ (operation == Max ? ~0ull : 0);
    return flip ^ lanes<Lane>(left ^ flip, right ^ flip, [](Lane a, Lane b) { return b < a ? b : a; });
  }
  if (operation >= LogicalAnd) {
    // Adding carries into the top bit of every lane that has another bit set.
    auto truth = [](u64 word) {
      return ((((word & ~TOP_BITS) + ~TOP_BITS) | word) & TOP_BITS) >> (8 * sizeof(Lane) - 1);
    };
    left = truth(left);
    right = truth(right);
  }
  if (operation == BitAnd || operation == LogicalAnd) return left & right;
  return operation == BitOr || operation == LogicalOr ? left | right : left ^ right;
}

struct Half {
  typedef u16 Lane;
  static __device__ float widen(u16 bits) {
    float value;
    asm("{ .reg .b16 h; mov.b16 h, %1; cvt.f32.f16 %0, h; }" : "=f"(value) : "h"(bits));
    return value;
  }
  static __device__ u16 round(float value) {
    u16 bits;
    asm("{ .reg .b16 h; cvt.rn.f16.f32 h, %1; mov.b16 %0, h; }" : "=h"(bits) : "f"(value));
    return bits;
  }
};

struct Brain {
  typedef u16 Lane;
  static __device__ float widen(u16 bits) { return __uint_as_float((u32)bits << 16); }
  static __device__ u16 round(float value) {
    u32 bits = __float_as_uint(value);
    return value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct Single {
  typedef u32 Lane;
  static __device__ float widen(u32 bits) { return __uint_as_float(bits); }
  static __device__ u32 round(float value) { return __float_as_uint(value); }
};

struct Double {
  typedef u64 Lane;
  static __device__ double widen(u64 bits) { return __longlong_as_double(bits); }
  static __device__ u64 round(double value) { return __double_as_longlong(value); }
};

template <typename Float>
__device__ __forceinline__ u64 floats(u64 left, u64 right, Operation operation) {
  typedef typename Float::Lane Lane;
  return lanes<Lane>(left, right, [=](Lane a, Lane b) -> Lane {
    auto x = Float::widen(a), y = Float::widen(b);
    if (operation <= Product) return Float::round(operation == Sum ? x + y : x * y);
    return (operation == Min ? y < x : y > x) ? b : a;
  });
}

__device__ __forceinline__ u64 combine(u64 left, u64 right, Element element, Operation operation) {
  switch (element) {
  case I8: case U8: return integers<u8>(left, right, operation, element == I8);
  case I16: case U16: return integers<u16>(left, right, operation, element == I16);
  case I32: case U32: return integers<u32>(left, right, operation, element == I32);
  case I64: case U64: return integers<u64>(left, right, operation, element == I64);
  case F16: return floats<Half>(left, right, operation);
  case Bf16: return floats<Brain>(left, right, operation);
  case F32: return floats<Single>(left, right, operation);
  default: return floats<Double>(left, right, operation);
  }
}

// What a thread takes at a time: up to 16 bytes, at any alignment.
typedef ulonglong2 Chunk;

__device__ __forceinline__ Chunk load(const u8 *from, u32 len) {
  if (len == 16 && (u64)from % 16 == 0) return *(const Chunk *)from;
  if (len == 16 && (u64)from % 4 == 0) {
    const u32 *words = (const u32 *)from;
    return {words[0] | (u64)words[1] << 32, words[2] | (u64)words[3] << 32};
  }
  Chunk chunk = {0, 0};
#pragma unroll 1
  while (len-- > 0) chunk = {chunk.x << 8 | from[len], chunk.y << 8 | chunk.x >> 56};
  return chunk;
}

__device__ __forceinline__ void store(u8 *to, Chunk chunk, u32 len) {
  if (len == 16 && (u64)to % 16 == 0) {
    *(Chunk *)to = chunk;
  } else if (len == 16 && (u64)to % 4 == 0) {
    u32 *words = (u32 *)to;
    words[0] = chunk.x, words[1] = chunk.x >> 32, words[2] = chunk.y, words[3] = chunk.y >> 32;
  } else {
#pragma unroll 1
    for (u32 at = 0; at < len; at++) {
      to[at] = chunk.x;
      chunk = {chunk.x >> 8 | chunk.y << 56, chunk.y >> 8};
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) reduce(const Reduction job) {
  u64 first = ((u64)blockIdx.x * THREADS + threadIdx.x) * sizeof(Chunk);
#pragma unroll 1
  for (u64 at = first; at < job.len; at += (u64)gridDim.x * THREADS * sizeof(Chunk)) {
    u32 len = min(job.len - at, (u64)sizeof(Chunk));
    Chunk left = load(job.left + at, len), right = load(job.right + at, len);
    // Each turn combines the low words and rotates, so that `combine` is compiled once.
#pragma unroll 1
    for (u32 turn = 0; turn < 2; turn++) {
      left = {left.y, combine(left.x, right.x, job.element, job.operation)};
      right.x = right.y;
    }
    store(job.to + at, left, len);
  }
  finish(job.signal);
}
