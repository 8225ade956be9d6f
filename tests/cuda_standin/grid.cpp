// The schedule is chosen to expose races. A lane runs until it must wait, a warp until all its
// lanes must, and a block until it ends or meets its cluster's barrier. So a missing barrier lets
// one thread get as far ahead as it can. The order of blocks, warps and lanes keeps reversing, so a
// kernel that relies on any one order fails.
#include "grid.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "fiber.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;  // NOLINT(readability-identifier-naming)

namespace standin {

unsigned cluster_blocks = 1;

namespace {

constexpr unsigned kLanes = 32;

// The first four fields are the sets of lanes that are in each state, with a bit for each lane.
struct Warp {
  unsigned ready;
  unsigned exchanging;
  unsigned at_barrier;
  unsigned at_cluster_barrier;
  struct {
    unsigned mask;
    unsigned source;
    uint64_t posted;
    Exchanged result;
  } lanes[kLanes];
};

struct Block {
  std::vector<Warp> warps;
  std::unique_ptr<void, void (*)(void*)> shared{nullptr, std::free};
  bool is_running = false;
};

struct Cluster {
  const std::function<void()>* thread;
  std::vector<Block> blocks;
  std::string error;
};

Cluster cluster;

// The fibers are never destroyed, because they stay suspended between grids.
std::deque<Fiber>& fibers() {
  static auto* const all = new std::deque<Fiber>;
  return *all;
}

Block& own_block() { return cluster.blocks[__clusterRelativeBlockRank()]; }
Warp& own_warp() { return own_block().warps[threadIdx.x / kLanes]; }

void run_threads() {
  for (;;) {
    (*cluster.thread)();
    Fiber::suspend();
  }
}

void complete_exchange(Warp& warp, unsigned mask) {
  unsigned ballot = 0;
  for (unsigned left = mask; left != 0; left &= left - 1) {
    const int i = std::countr_zero(left);
    if (warp.lanes[i].mask != mask) return;  // That lane waits in a different exchange.
    ballot |= static_cast<unsigned>(warp.lanes[i].posted != 0) << i;
  }
  for (unsigned left = mask; left != 0; left &= left - 1) {
    auto& own = warp.lanes[std::countr_zero(left)];
    own.result = {warp.lanes[own.source].posted, ballot};
  }
  warp.exchanging &= ~mask;
  warp.ready |= mask;
}

void run_warp(unsigned index, bool backwards) {
  for (Warp& warp = own_block().warps[index]; warp.ready != 0;) {
    const int next = backwards ? 31 - std::countl_zero(warp.ready) : std::countr_zero(warp.ready);
    warp.ready &= ~(1U << next);
    threadIdx.x = index * kLanes + next;
    fibers()[__clusterRelativeBlockRank() * blockDim.x + threadIdx.x].resume();
  }
}

void start_block(Block& block, size_t shared_bytes) {
  block.warps.resize((blockDim.x + kLanes - 1) / kLanes);
  unsigned left = blockDim.x;
  for (Warp& warp : block.warps) {
    warp.ready = ~0U >> (kLanes - std::min(kLanes, left));
    warp.exchanging = warp.at_barrier = warp.at_cluster_barrier = 0;
    left -= kLanes;
  }
  // The size is exact, so that ASan finds an access past the end. Unwritten floats read as NaN.
  block.shared.reset(shared_bytes > 0 ? std::malloc(shared_bytes) : nullptr);
  if (block.shared) std::memset(block.shared.get(), 0xFF, shared_bytes);
}

// Runs the current block until it ends or meets the cluster's barrier.
void run_block(bool backwards) {
  Block& block = own_block();
  const auto count = static_cast<unsigned>(block.warps.size());
  block.is_running = true;
  for (bool waiting = true; waiting && cluster.error.empty(); backwards = !backwards) {
    for (unsigned i = 0; i < count; ++i) run_warp(backwards ? count - 1 - i : i, backwards);
    waiting = false;
    for (Warp& warp : block.warps) {
      if (warp.exchanging != 0)
        cluster.error = "a warp operation waits for a lane that never comes";
      waiting = waiting || warp.at_barrier != 0;
      warp.ready = std::exchange(warp.at_barrier, 0);
    }
  }
  block.is_running = false;
  for (Warp& warp : block.warps) {
    warp.ready = std::exchange(warp.at_cluster_barrier, 0);
    block.is_running = block.is_running || warp.ready != 0;
  }
}

void run_cluster(unsigned index, size_t shared_bytes, bool backwards) {
  for (Block& block : cluster.blocks) start_block(block, shared_bytes);
  do {
    for (unsigned i = 0; i < cluster_blocks; ++i) {
      blockIdx.x = index * cluster_blocks + (backwards ? cluster_blocks - 1 - i : i);
      run_block(backwards);
    }
    backwards = !backwards;
  } while (cluster.error.empty() && std::any_of(cluster.blocks.begin(), cluster.blocks.end(),
                                                std::mem_fn(&Block::is_running)));
}

}  // namespace

Exchanged exchange(unsigned mask, uint64_t value, unsigned source_lane) {
  Warp& warp = own_warp();
  const unsigned own = lane();
  if ((mask >> own & 1) == 0 || source_lane >= kLanes || (mask >> source_lane & 1) == 0) {
    cluster.error = "a warp operation uses a lane outside its mask";
    return {};
  }
  warp.lanes[own] = {mask, source_lane, value, {}};
  warp.exchanging |= 1U << own;
  if ((warp.exchanging & mask) == mask) complete_exchange(warp, mask);
  Fiber::suspend();
  return warp.lanes[own].result;
}

void block_barrier() {
  own_warp().at_barrier |= 1U << lane();
  Fiber::suspend();
}

void cluster_barrier() {
  own_warp().at_cluster_barrier |= 1U << lane();
  Fiber::suspend();
}

uint4* dynamic_shared() { return static_cast<uint4*>(own_block().shared.get()); }

void* in_block(const void* own, unsigned rank) {
  if (rank >= cluster_blocks || !cluster.blocks[rank].is_running) {
    cluster.error = "a block uses the shared memory of one that has not started, or has ended";
    rank = __clusterRelativeBlockRank();
  }
  return static_cast<char*>(cluster.blocks[rank].shared.get()) +
         (static_cast<const char*>(own) - static_cast<const char*>(own_block().shared.get()));
}

std::string run_grid(const Geometry& geometry, const std::function<void()>& thread) {
  static unsigned grids = 0;
  const bool backwards = ++grids % 2 == 0;
  gridDim = geometry.blocks;
  blockDim = geometry.threads;
  threadIdx = blockIdx = {0, 0, 0};
  cluster_blocks = geometry.cluster_blocks;
  while (fibers().size() < size_t{cluster_blocks} * blockDim.x) fibers().emplace_back(run_threads);
  cluster.thread = &thread;
  cluster.error.clear();
  cluster.blocks.clear();
  cluster.blocks.resize(cluster_blocks);
  const unsigned clusters = gridDim.x / cluster_blocks;
  for (unsigned i = 0; i < clusters && cluster.error.empty(); ++i) {
    run_cluster(backwards ? clusters - 1 - i : i, geometry.shared_bytes, (grids / 2 + i) % 2 == 0);
  }
  if (!cluster.error.empty()) fibers().clear();  // They are stuck in the middle of the kernel.
  return cluster.error;
}

}  // namespace standin
