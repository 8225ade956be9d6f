// Running totals across a warp, for kernels that compact or sort.
#pragma once

#include <cstdint>

#include "backends/cuda/launch.cuh"

namespace logitkit::cuda {

inline constexpr unsigned kWholeWarp = ~0U;
inline constexpr int kWarpsInBlock = kBlockThreads / kWarp;

__device__ inline int warp_lane() { return static_cast<int>(threadIdx.x) % kWarp; }
__device__ inline int64_t grid_warp() { return grid_thread() / kWarp; }

// How many of the lanes in `votes` come before this one.
__device__ inline int votes_before(unsigned votes) {
  return __popc(votes & ((1U << warp_lane()) - 1));
}

// The sum over this lane and those before it. The whole warp calls it.
__device__ inline int64_t warp_running_sum(int64_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int64_t earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (warp_lane() >= distance) value += earlier;
  }
  return value;
}

// A whole warp writes, for each count, `start` plus the sum of those before it, and returns `start`
// plus their total. `before` may be `counts`.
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
