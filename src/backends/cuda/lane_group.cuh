// A LaneGroup is a warp, or an aligned part of one, whose lanes work on one item together.
#pragma once

#include <cstdint>

#include "backends/cuda/launch.cuh"
#include "rules/number.h"

namespace logitkit::cuda {

struct LaneGroup {
  int size;  // A power of two, up to kWarp.
  int lane;
  unsigned mask;

  static __device__ LaneGroup of(int size) {
    if (size == kWarp) return {kWarp, warp_lane(), kWholeWarp};  // Shuffles then check no mask.
    const int lane = warp_lane() & (size - 1);
    return {size, lane, (kWholeWarp >> (kWarp - size)) << (warp_lane() - lane)};
  }

  // This group's number in the grid.
  __device__ int64_t in_grid() const { return grid_thread() >> (__ffs(size) - 1); }
  __device__ void sync() const { __syncwarp(mask); }

  // Returns the value of lane `lane ^ distance`. T is any whole number of 32-bit words.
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

  // A butterfly reduction. If `combine` is commutative, every lane gets the same bits.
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

// Calls `visit(item, lanes)` for the items [0, count), each on one LaneGroup of the grid.
template <class Visitor>
__device__ void for_each_item(int64_t count, int group_size, const Visitor& visit) {
  const LaneGroup lanes = LaneGroup::of(group_size);
  const int64_t groups = grid_threads() >> (__ffs(group_size) - 1);
  for (int64_t item = lanes.in_grid(); item < count; item += groups) visit(item, lanes);
}

}  // namespace logitkit::cuda
