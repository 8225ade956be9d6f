// A lane runs until it must wait, and a warp until all its lanes must, so a missing barrier lets
// one thread get as far ahead as it can. Blocks, warps and lanes change direction from turn to
// turn, so a kernel that relies on any one order fails.
#include "grid.h"

#include <bit>
#include <deque>
#include <utility>
#include <vector>

#include "fiber.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;  // NOLINT(readability-identifier-naming)

namespace standin {
namespace {

constexpr unsigned kLanes = 32;

// Each mask has a bit for each lane.
struct Warp {
  unsigned ready;
  unsigned exchanging;
  unsigned at_barrier;
  struct {
    unsigned mask;
    unsigned source;
    uint64_t posted;
    Exchanged result;
  } lanes[kLanes];
};

struct Block {
  const std::function<void()>* thread;
  std::vector<Warp> warps;
  int votes;
  int counted_votes;
  std::string error;
};

Block block;

// Never destroyed: fibers stay suspended between grids.
std::deque<Fiber>& fibers() {
  static auto* const all = new std::deque<Fiber>;
  return *all;
}

Warp& own_warp() { return block.warps[threadIdx.x / kLanes]; }

void run_threads() {
  for (;;) {
    (*block.thread)();
    Fiber::suspend();
  }
}

void complete_exchange(Warp& warp, unsigned mask) {
  unsigned ballot = 0;
  for (unsigned left = mask; left != 0; left &= left - 1) {
    const int i = std::countr_zero(left);
    if (warp.lanes[i].mask != mask) return;  // That lane is in another team's exchange.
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
  for (Warp& warp = block.warps[index]; warp.ready != 0;) {
    const int next = backwards ? 31 - std::countl_zero(warp.ready) : std::countr_zero(warp.ready);
    warp.ready &= ~(1U << next);
    threadIdx.x = index * kLanes + next;
    fibers()[threadIdx.x].resume();
  }
}

void run_block(bool backwards) {
  const unsigned count = (blockDim.x + kLanes - 1) / kLanes;
  block.warps.resize(count);
  for (unsigned i = 0; i < count; ++i) {
    const unsigned lanes = std::min(kLanes, blockDim.x - i * kLanes);
    block.warps[i].ready = ~0U >> (kLanes - lanes);
    block.warps[i].exchanging = block.warps[i].at_barrier = 0;
  }
  for (bool waiting = true; waiting && block.error.empty(); backwards = !backwards) {
    block.votes = 0;
    for (unsigned i = 0; i < count; ++i) run_warp(backwards ? count - 1 - i : i, backwards);
    block.counted_votes = block.votes;
    waiting = false;
    for (Warp& warp : block.warps) {
      if (warp.exchanging != 0) block.error = "a warp operation waits for a lane that never comes";
      waiting = waiting || warp.at_barrier != 0;
      warp.ready = std::exchange(warp.at_barrier, 0);
    }
  }
}

}  // namespace

Exchanged exchange(unsigned mask, uint64_t value, unsigned source_lane) {
  Warp& warp = own_warp();
  const unsigned own = lane();
  if ((mask >> own & 1) == 0 || source_lane >= kLanes || (mask >> source_lane & 1) == 0) {
    block.error = "a warp operation uses a lane outside its mask";
    return {};
  }
  warp.lanes[own] = {mask, source_lane, value, {}};
  warp.exchanging |= 1U << own;
  if ((warp.exchanging & mask) == mask) complete_exchange(warp, mask);
  Fiber::suspend();
  return warp.lanes[own].result;
}

int barrier(bool vote) {
  own_warp().at_barrier |= 1U << lane();
  block.votes += vote ? 1 : 0;
  Fiber::suspend();
  return block.counted_votes;
}

std::string run_grid(dim3 blocks, dim3 threads, const std::function<void()>& thread) {
  static unsigned grids = 0;
  const bool backwards = ++grids % 2 == 0;
  while (fibers().size() < threads.x) fibers().emplace_back(run_threads);
  block.thread = &thread;
  block.error.clear();
  gridDim = blocks;
  blockDim = threads;
  threadIdx = blockIdx = {0, 0, 0};
  for (unsigned i = 0; i < blocks.x && block.error.empty(); ++i) {
    blockIdx.x = backwards ? blocks.x - 1 - i : i;
    run_block((grids / 2 + i) % 2 == 0);
  }
  if (!block.error.empty()) fibers().clear();  // They are stuck in the middle of the kernel.
  return block.error;
}

}  // namespace standin
