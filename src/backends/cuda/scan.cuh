// Prefix sums across a warp, for kernels that compact or sort.
#pragma once

#include <cstdint>

#include "backends/cuda/launch.cuh"

namespace logitkit::cuda {

// How many of the lanes in `votes` come before this one.
__device__ inline int votes_before(unsigned votes) {
  return __popc(votes & ((1U << warp_lane()) - 1));
}

// The inclusive prefix sum over the lanes. The whole warp calls it.
template <class Integer>
__device__ Integer warp_running_sum(Integer value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const Integer earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (warp_lane() >= distance) value += earlier;
  }
  return value;
}

// An exclusive prefix sum by one warp: before[i] = start + sum(counts[0, i)). Returns `start` plus
// the total. `before` may be `counts`.
__device__ inline int64_t warp_scan(const int64_t* counts, int64_t size, int64_t start,
                                    int64_t* before) {
  // Each lane takes several neighbours, so that their loads overlap.
  constexpr int kEach = 8;
  for (int64_t first = 0; first < size; first += kWarp * kEach) {
    const int64_t own = first + warp_lane() * kEach;
    int64_t values[kEach];
    int64_t sum = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      values[i] = own + i < size ? counts[own + i] : 0;
      sum += values[i];
    }
    const int64_t through = start + warp_running_sum(sum);
    int64_t running = through - sum;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (own + i < size) before[own + i] = running;
      running += values[i];
    }
    start = __shfl_sync(kWholeWarp, through, kWarp - 1);
  }
  return start;
}

}  // namespace logitkit::cuda
