// The threads that share one row in top-k and sampling: a block, or a cluster of blocks when there
// are too few rows to fill the GPU. Every thread of the group calls each function here. All sums
// are of integers, so no result depends on the group's size.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "backends/cuda/cluster.cuh"
#include "backends/cuda/team.cuh"

namespace logitkit::cuda {

inline constexpr int kMostGroupBlockThreads = 512;

// Where a target falls when the threads' amounts are laid end to end.
struct Landing {
  int thread;
  uint64_t within;  // The target, less the amounts before that thread's.
  uint64_t amount;  // That thread's.
};

// A bin for each thread of a block. Its halves are apart because shared memory adds only 32 bits in
// one instruction.
struct Histogram {
  unsigned low[kMostGroupBlockThreads];
  unsigned high[kMostGroupBlockThreads];

  __device__ uint64_t operator[](unsigned bin) const {
    return uint64_t{high[bin]} << 32 | low[bin];
  }

  __device__ void add(unsigned bin, uint64_t amount) {
    const auto part = static_cast<unsigned>(amount);
    const unsigned carry = atomicAdd(low + bin, part) > ~part ? 1 : 0;
    const unsigned rest = static_cast<unsigned>(amount >> 32) + carry;
    if (rest != 0) atomicAdd(high + bin, rest);
  }
};

// What the blocks of a group read from each other. A kernel's dynamic shared memory begins with it.
struct GroupMemory {
  alignas(16) unsigned char posted[16];  // This block's part of a reduction.
  Landing landing;
  Histogram histogram;

  template <class T>
  __device__ T& posted_as() {
    static_assert(sizeof(T) <= sizeof posted);
    void* const bytes = posted;
    return *static_cast<T*>(bytes);
  }
};

// The grid for `rows` rows of `size` elements. A kernel loops over the rows that its grid does not
// cover. `Memory` is its dynamic shared memory.
template <class Memory, class Args>
Grid grid_for_rows(const Runtime& runtime, void (*kernel)(Args), int64_t rows, int64_t size) {
  // With a smaller share, a block spends longer at the cluster's barriers than it saves.
  constexpr int64_t kFewestBlockElements = 8192;
  // A power of two, of whole warps.
  const auto threads = static_cast<int>(std::bit_floor(
      static_cast<uint64_t>(std::clamp<int64_t>(size / 32, kWarp, kMostGroupBlockThreads))));
  int64_t blocks = size / kFewestBlockElements;
  if (blocks > 1) {
    const KernelLimits limits = KernelLimits::of(runtime, kernel);
    blocks = std::min({blocks, int64_t{limits.cluster_blocks}, limits.multiprocessors / rows});
  }
  return {std::min(rows, int64_t{1} << 24), static_cast<int>(std::max<int64_t>(blocks, 1)), threads,
          sizeof(Memory)};
}

struct ThreadGroup {
  int blocks;
  int rank;  // Of this block.

  static __device__ ThreadGroup cluster() { return {Cluster::blocks(), Cluster::rank()}; }
  static __device__ ThreadGroup block() { return {1, 0}; }

  static __device__ GroupMemory& memory() { return *dynamic_shared<GroupMemory>(); }

  __device__ int thread() const { return static_cast<int>(rank * blockDim.x + threadIdx.x); }
  __device__ int threads() const { return static_cast<int>(blocks * blockDim.x); }
  __device__ void sync() const { blocks > 1 ? Cluster::sync() : __syncthreads(); }

  // The same part of dynamic shared memory in the group's block `other`.
  template <class T>
  __device__ T& in_block(T& own, int other) const {
    return blocks > 1 ? *Cluster::in_block(&own, other) : own;
  }

  // Every thread gets the result. `combine` is associative and commutative.
  template <class T, class Combine>
  __device__ T reduce(const T& value, const Combine& combine) const {
    __shared__ T of_warp[kWarp];
    const Team warp = Team::of(kWarp);
    const T own = warp.reduce(value, combine);
    if (warp.lane == 0) of_warp[threadIdx.x / kWarp] = own;
    __syncthreads();
    const int warps = static_cast<int>(blockDim.x) / kWarp;
    T all = Team::of(warps).reduce(of_warp[warp.lane % warps], combine);
    if (blocks > 1) {
      T& posted = memory().posted_as<T>();
      if (threadIdx.x == 0) posted = all;
      sync();
#pragma unroll
      for (int other = 0; other < kMostClusterBlocks; ++other) {
        if (other < blocks && other != rank) all = combine(all, in_block(posted, other));
      }
    }
    sync();  // Before a later call overwrites what was posted.
    return all;
  }

  template <class T>
  __device__ T sum(const T& value) const {
    return reduce(value, [](const T& a, const T& b) { return a + b; });
  }

  // `target_of(total)` is below the total of the threads' amounts.
  template <class TargetOf>
  __device__ Landing landing(uint64_t amount, const TargetOf& target_of) const {
    __shared__ uint64_t of_warp[kWarp];
    const int lane = static_cast<int>(threadIdx.x) % kWarp;
    const int warp = static_cast<int>(threadIdx.x) / kWarp;
    unsigned long long running = amount;
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const unsigned long long earlier = __shfl_up_sync(~0U, running, distance);
      if (lane >= distance) running += earlier;
    }
    if (lane == kWarp - 1) of_warp[warp] = running;
    __syncthreads();
    uint64_t before = running - amount;
    uint64_t total = 0;
    for (int other = 0; other < static_cast<int>(blockDim.x) / kWarp; ++other) {
      if (other < warp) before += of_warp[other];
      total += of_warp[other];
    }
    if (blocks > 1) {
      auto& posted = memory().posted_as<uint64_t>();
      if (threadIdx.x == 0) posted = total;
      sync();
#pragma unroll
      for (int other = 0; other < kMostClusterBlocks; ++other) {
        const uint64_t theirs = other < blocks && other != rank ? in_block(posted, other) : 0;
        if (other < rank) before += theirs;
        total += theirs;
      }
    }
    if (const uint64_t within = target_of(total) - before; within < amount) {
      for (int other = 0; other < blocks; ++other) {
        in_block(memory().landing, other) = {thread(), within, amount};
      }
    }
    sync();
    return memory().landing;
  }

  // Calls `fill(histogram)` on an empty one in each block. Thread i of every block then gets the
  // group's total in bin i.
  template <class Fill>
  __device__ uint64_t histogram(const Fill& fill) const {
    Histogram& own = memory().histogram;
    own.low[threadIdx.x] = own.high[threadIdx.x] = 0;
    __syncthreads();
    fill(own);
    sync();
    uint64_t total = 0;
#pragma unroll
    for (int other = 0; other < kMostClusterBlocks; ++other) {
      if (other < blocks) total += in_block(own, other)[threadIdx.x];
    }
    if (blocks > 1) sync();  // Before a later call clears it.
    return total;
  }
};

}  // namespace logitkit::cuda
