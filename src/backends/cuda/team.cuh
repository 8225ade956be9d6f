// Threads that work together: a team is a warp or an aligned part of one. Every sum here is taken
// in an order that the launch geometry fixes, never by floating-point atomics.
#pragma once

#include <cstdint>

#include "backends/cuda/launch.cuh"
#include "rules/number.h"

namespace logitkit::cuda {

struct Team {
  int size;  // A power of two, up to kWarp.
  int lane;
  unsigned mask;

  static __device__ Team of(int size) {
    const int in_warp = static_cast<int>(threadIdx.x) % kWarp;
    const int lane = in_warp & (size - 1);
    return {size, lane, (~0U >> (kWarp - size)) << (in_warp - lane)};
  }

  __device__ void sync() const { __syncwarp(mask); }

  // The value of the lane whose number differs by `distance`. T is any whole number of words.
  template <class T>
  __device__ T exchange(const T& value, int distance) const {
    struct Words {
      unsigned of[sizeof(T) / sizeof(unsigned)];  // NOLINT(bugprone-sizeof-expression)
    };
    auto words = bits_as<Words>(value);
#pragma unroll
    for (unsigned& word : words.of) word = __shfl_xor_sync(mask, word, distance);
    return bits_as<T>(words);
  }

  // Every lane gets the result, and the same one if `combine` is commutative.
  template <class T, class Combine>
  __device__ T reduce(T value, const Combine& combine) const {
    for (int distance = size / 2; distance > 0; distance /= 2) {
      value = combine(value, exchange(value, distance));
    }
    return value;
  }

  template <class T>
  __device__ T sum(const T& value) const {
    return reduce(value, [](const T& a, const T& b) { return a + b; });
  }
};

// Calls `visit(item, team)` for items [0, count), each on one team of the grid.
template <class Visitor>
__device__ void for_each_item(int64_t count, int team_size, const Visitor& visit) {
  const Team team = Team::of(team_size);
  const int shift = __ffs(team_size) - 1;
  for (int64_t item = grid_thread() >> shift; item < count; item += grid_threads() >> shift) {
    visit(item, team);
  }
}

// Every thread of a block of whole warps calls it, and gets the sum.
template <class T>
__device__ T block_sum(const T& value) {
  __shared__ T of_warp[kWarp];
  const Team warp = Team::of(kWarp);
  const T own = warp.sum(value);
  if (warp.lane == 0) of_warp[threadIdx.x / kWarp] = own;
  __syncthreads();
  const T total =
      warp.sum(warp.lane < static_cast<int>(blockDim.x) / kWarp ? of_warp[warp.lane] : T{});
  __syncthreads();  // Before a later call overwrites the array.
  return total;
}

// Where a grid's blocks meet.
template <class T>
struct GridSum {
  T* of_block;
  unsigned* finished_blocks;

  static GridSum prepare(Runtime& runtime, int64_t blocks) {
    const GridSum sum{runtime.workspace.take<T>(blocks), runtime.workspace.take<unsigned>(1)};
    if (blocks > 1) zero_bytes(runtime, sum.finished_blocks, sizeof(unsigned));
    return sum;
  }

  // Every thread of the grid calls it. One thread, of the block that finishes last, then calls
  // `deliver(sum)`.
  template <class Deliver>
  __device__ void operator()(const T& value, const Deliver& deliver) const {
    __shared__ bool is_last;
    T total = block_sum(value);
    if (gridDim.x > 1) {
      if (threadIdx.x == 0) {
        of_block[blockIdx.x] = total;
        __threadfence();
        is_last = atomicAdd(finished_blocks, 1U) == gridDim.x - 1;
        __threadfence();
      }
      __syncthreads();
      if (!is_last) return;
      total = T{};
      for (unsigned i = threadIdx.x; i < gridDim.x; i += blockDim.x) total = total + of_block[i];
      total = block_sum(total);
    }
    if (threadIdx.x == 0) deliver(total);
  }
};

}  // namespace logitkit::cuda
