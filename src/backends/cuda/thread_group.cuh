// The threads that share one row in top-k and sampling: a block, or a cluster of blocks when there
// are too few rows to fill the GPU. Every thread of the group calls each function here. All sums
// are of integers, so no result depends on the group's size.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "backends/cuda/block_reduce.cuh"
#include "backends/cuda/cluster.cuh"
#include "backends/cuda/scan.cuh"

namespace logitkit::cuda {

inline constexpr int kMostGroupBlockThreads = 512;

// The result of a search in the prefix sums of the threads' amounts.
struct Landing {
  int thread;       // The first whose inclusive prefix sum exceeds the target.
  uint64_t within;  // The target, less the amounts of the threads before it.
  uint64_t amount;  // That thread's own.
};

// One 64-bit bin for each thread of a block. A bin is kept as two halves, because a 64-bit atomic
// addition in shared memory compiles to a compare-and-swap loop.
struct Histogram {
  unsigned low[kMostGroupBlockThreads];
  unsigned high[kMostGroupBlockThreads];

  __device__ uint64_t operator[](unsigned bin) const {
    return uint64_t{high[bin]} << 32 | low[bin];
  }

  __device__ void add(unsigned bin, uint64_t amount) {
    const auto part = static_cast<unsigned>(amount);
    const unsigned carry = atomicAdd(low + bin, part) > ~part ? 1 : 0;
    const unsigned upper = static_cast<unsigned>(amount >> 32) + carry;
    if (upper != 0) atomicAdd(high + bin, upper);
  }
};

// What the blocks of a group read from each other. A kernel's dynamic shared memory begins with it.
struct GroupMemory {
  alignas(16) unsigned char posted[16];  // This block's part of a reduction.
  Landing landing;
  Histogram histogram;
};

// The grid for up to 2^24 of `rows` rows of `size` elements, with a cluster for each. `Shared` is
// the dynamic shared memory of the kernel.
template <class Shared, class Args>
Grid grid_for_rows(const Runtime& runtime, void (*kernel)(Args), int64_t rows, int64_t size) {
  // With a smaller share, a block spends longer at the cluster's barriers than it saves.
  constexpr int64_t kFewestBlockElements = 8192;
  // block_reduce needs the number of warps to be a power of two.
  const auto threads = static_cast<int>(std::bit_floor(
      static_cast<uint64_t>(std::clamp<int64_t>(size / 32, kWarp, kMostGroupBlockThreads))));
  int64_t blocks = size / kFewestBlockElements;
  if (blocks > 1) {
    const KernelLimits limits = KernelLimits::of(runtime, kernel);
    blocks = std::min({blocks, int64_t{limits.cluster_blocks}, limits.multiprocessors / rows});
  }
  return {std::min(rows, int64_t{1} << 24), static_cast<int>(std::max<int64_t>(blocks, 1)), threads,
          sizeof(Shared)};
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

  // Posts this block's `value`, and calls `visit(other, value)` with that of each other block.
  template <class T, class Visitor>
  __device__ void for_other_blocks(T value, const Visitor& visit) const {
    static_assert(sizeof(T) <= sizeof(GroupMemory::posted));
    T& posted = *static_cast<T*>(static_cast<void*>(memory().posted));
    if (threadIdx.x == 0) posted = value;
    sync();
#pragma unroll
    for (int other = 0; other < kMostClusterBlocks; ++other) {
      if (other < blocks && other != rank) visit(other, in_block(posted, other));
    }
  }

  // Every thread gets the result. `combine` is associative and commutative.
  template <class T, class Combine>
  __device__ T reduce(const T& value, const Combine& combine) const {
    T all = block_reduce(value, combine);
    if (blocks == 1) return all;
    for_other_blocks(all, [&](int /*other*/, const T& theirs) { all = combine(all, theirs); });
    sync();  // A later call overwrites what was posted.
    return all;
  }

  template <class T>
  __device__ T sum(const T& value) const {
    return reduce(value, [](const T& a, const T& b) { return a + b; });
  }

  // Finds the thread at which the prefix sum of `amount` passes `target_of(total)`, which is below
  // the total.
  template <class TargetOf>
  __device__ Landing landing(uint64_t amount, const TargetOf& target_of) const {
    __shared__ uint64_t of_warp[kWarp];
    const int warp = static_cast<int>(threadIdx.x) / kWarp;
    const uint64_t running = warp_running_sum(amount);
    if (warp_lane() == kWarp - 1) of_warp[warp] = running;
    __syncthreads();
    uint64_t before = running - amount;
    uint64_t total = 0;
    for (int other = 0; other < static_cast<int>(blockDim.x) / kWarp; ++other) {
      if (other < warp) before += of_warp[other];
      total += of_warp[other];
    }
    if (blocks > 1) {
      for_other_blocks(total, [&](int other, uint64_t theirs) {
        if (other < rank) before += theirs;
        total += theirs;
      });
    }
    if (const uint64_t within = target_of(total) - before; within < amount) {
      for (int other = 0; other < blocks; ++other) {
        in_block(memory().landing, other) = {thread(), within, amount};
      }
    }
    sync();
    return memory().landing;
  }

  // Calls `fill(histogram)` on an empty histogram in each block. Thread i of every block then gets
  // the sum of bin i over the group.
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
    if (blocks > 1) sync();  // A later call clears the histogram.
    return total;
  }
};

}  // namespace logitkit::cuda
