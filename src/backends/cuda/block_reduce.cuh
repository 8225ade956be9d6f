// Reductions over a block and over a grid. The launch geometry fixes the order of the additions, so
// a sum has the same bits in every run, which floating-point atomics would not give.
#pragma once

#include <cstdint>

#include "backends/cuda/lane_group.cuh"
#include "backends/cuda/scratch.h"

namespace logitkit::cuda {

// Every thread of the block calls it and gets the result. The number of warps is a power of two.
template <class T, class Combine>
__device__ T block_reduce(const T& value, const Combine& combine) {
  __shared__ T of_warp[kWarp];
  const T own = LaneGroup::of(kWarp).reduce(value, combine);
  if (warp_lane() == 0) of_warp[threadIdx.x / kWarp] = own;
  __syncthreads();
  const LaneGroup warps = LaneGroup::of(static_cast<int>(blockDim.x) / kWarp);
  const T all = warps.reduce(of_warp[warps.lane], combine);
  __syncthreads();  // A later call overwrites the array.
  return all;
}

template <class T>
__device__ T block_sum(const T& value) {
  return block_reduce(value, [](const T& a, const T& b) { return a + b; });
}

// A sum over a grid in one launch: each block stores its sum, and the last to finish adds them up.
template <class T>
struct GridSum {
  T* of_block;
  unsigned* finished_blocks;

  static GridSum take(Scratch& scratch, int64_t blocks) {
    return {scratch.take<T>(blocks), scratch.take<unsigned>(1)};
  }

  // Must precede the first launch. Each launch leaves the counter at 0 for the next.
  void reset(Runtime& runtime, int64_t blocks) const {
    if (blocks > 1) zero_bytes(runtime, finished_blocks, sizeof(unsigned));
  }

  // Every thread of the grid calls it, and one of them then calls `deliver(sum)`.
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
        if (is_last) *finished_blocks = 0;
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
