// Starts kernels on a context's stream, in plain C++ that the tests' host stand-in also compiles.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "backends/cuda/status.h"
#include "core/layout.h"
#include "core/runtime.h"

namespace logitkit::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kWholeWarp = ~0U;
inline constexpr int kBlockThreads = 256;
inline constexpr int kWarpsInBlock = kBlockThreads / kWarp;
inline constexpr int kMostBlockThreads = 1024;
// For __launch_bounds__. Without it, ptxas spills registers to fit more blocks on a multiprocessor
// than it takes to keep memory busy.
inline constexpr int kFewestResidentBlocks = 2;

// The number of blocks, of kBlockThreads each, for a kernel with a grid-stride loop.
inline int64_t blocks_for(int64_t threads, int64_t most = int64_t{1} << 24) {
  return std::clamp<int64_t>(ceil_div(threads, kBlockThreads), 1, most);
}

struct Grid {
  int64_t clusters;
  int cluster_blocks;  // 1 for a launch without clusters.
  int block_threads;
  size_t shared_bytes;  // Of dynamic shared memory, for each block.
};

// A kernel takes one struct, as `const __grid_constant__ Args args`. That keeps it in constant
// memory, where a reference to it would otherwise make each thread copy it to the stack.
template <class Args>
void launch(Runtime& runtime, void (*kernel)(Args), const Grid& grid, const Args& args) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.clusters * grid.cluster_blocks));
  config.blockDim = dim3(static_cast<unsigned>(grid.block_threads));
  config.dynamicSmemBytes = grid.shared_bytes;
  config.attrs = &cluster;
  config.numAttrs = grid.cluster_blocks > 1 ? 1 : 0;
  config.stream = static_cast<cudaStream_t>(runtime.stream);
  check_status(cudaLaunchKernelEx(&config, kernel, args), "launch a kernel");
}

template <class Args>
void launch(Runtime& runtime, void (*kernel)(Args), int64_t blocks, int threads, const Args& args) {
  launch(runtime, kernel, Grid{blocks, 1, threads, 0}, args);
}

// Sets `bytes` of device memory to zero, in the stream's order.
inline void zero_bytes(Runtime& runtime, void* memory, size_t bytes) {
  check_status(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(runtime.stream)),
               "clear memory");
}

__device__ inline int64_t grid_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }
__device__ inline int64_t grid_warp() { return grid_thread() / kWarp; }
__device__ inline int warp_lane() { return static_cast<int>(threadIdx.x % kWarp); }

}  // namespace logitkit::cuda
