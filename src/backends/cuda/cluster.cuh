// Clusters and dynamic shared memory. From sm_90 on, up to eight blocks can be launched as a
// cluster: they run at the same time, have a common barrier, and reach each other's shared memory.
// On older GPUs every cluster is one block, so a kernel is written once for both.
#pragma once

#include <cuda_runtime.h>

#include "backends/cuda/launch.cuh"

#if !defined(__CUDACC__) || __CUDA_ARCH__ >= 900
#define LK_HAS_CLUSTERS 1
#else
#define LK_HAS_CLUSTERS 0
#endif

namespace logitkit::cuda {

// The largest cluster that every GPU with clusters can launch.
inline constexpr int kMostClusterBlocks = 8;

// What the current GPU allows one kernel.
struct KernelLimits {
  int cluster_blocks;
  int shared_bytes;  // Of dynamic shared memory, for each block.
  int multiprocessors;

  // Also lifts the kernel's default limit of 48 KiB of shared memory.
  template <class Args>
  static KernelLimits of(const Runtime& runtime, void (*kernel)(Args)) {
    const auto of_device = [&](cudaDeviceAttr attribute) {
      int value = 0;
      check_status(cudaDeviceGetAttribute(&value, attribute, runtime.device.index),
                   "describe a device");
      return value;
    };
    cudaFuncAttributes compiled{};
    check_status(cudaFuncGetAttributes(&compiled, kernel), "load a kernel");
    const int shared_bytes = of_device(cudaDevAttrMaxSharedMemoryPerBlockOptin) -
                             static_cast<int>(compiled.sharedSizeBytes);
    if (compiled.maxDynamicSharedSizeBytes < shared_bytes) {
      check_status(
          cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "give a kernel shared memory");
    }
    // A new GPU may be running code that was compiled for an old one.
    const bool has_clusters = compiled.ptxVersion >= 90 && of_device(cudaDevAttrClusterLaunch) != 0;
    return {has_clusters ? kMostClusterBlocks : 1, shared_bytes,
            of_device(cudaDevAttrMultiProcessorCount)};
  }
};

// The block's dynamic shared memory. Whatever must last across a cluster's barrier belongs here,
// because the host stand-in gives all blocks the same __shared__ variables.
template <class T>
__device__ T* dynamic_shared() {
#ifdef __CUDACC__
  extern __shared__ uint4 memory[];
#else
  uint4* const memory = standin::dynamic_shared();
#endif
  return reinterpret_cast<T*>(memory);
}

struct Cluster {
#if LK_HAS_CLUSTERS
  static __device__ int blocks() { return static_cast<int>(__clusterSizeInBlocks()); }
  static __device__ int rank() { return static_cast<int>(__clusterRelativeBlockRank()); }

  // Waits for every thread of the cluster, and makes their writes visible.
  static __device__ void sync() {
    if (blocks() == 1) return __syncthreads();
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
  }

  // The two halves of a barrier that tells a block that the others have started. It orders no
  // memory, so it costs nothing if there is work between the halves.
  static __device__ void announce_start() {
    if (blocks() > 1) __cluster_barrier_arrive_relaxed();
  }
  static __device__ void await_start() {
    if (blocks() > 1) __cluster_barrier_wait();
  }

  // The same place in another block's shared memory. That block must have started and must not have
  // ended, which takes a barrier before the first access and another after the last.
  template <class T>
  static __device__ T* in_block(T* own, int rank) {
    return static_cast<T*>(__cluster_map_shared_rank(own, rank));
  }
#else
  static __device__ int blocks() { return 1; }
  static __device__ int rank() { return 0; }
  static __device__ void sync() { __syncthreads(); }
  static __device__ void announce_start() {}
  static __device__ void await_start() {}
  template <class T>
  static __device__ T* in_block(T* own, int /*rank*/) {
    return own;
  }
#endif

  // This cluster's number in the grid, and how many there are.
  static __device__ int64_t index() { return blockIdx.x / blocks(); }
  static __device__ int64_t count() { return gridDim.x / blocks(); }

  // This thread's number in the cluster.
  static __device__ int thread() { return static_cast<int>(rank() * blockDim.x + threadIdx.x); }
};

}  // namespace logitkit::cuda
