#include "core/workspace.h"

#include <algorithm>

namespace logitkit {
namespace {

constexpr size_t kSmallestBlock = size_t{1} << 16;

size_t aligned(size_t value) {
  return (value + Workspace::kAlignment - 1) / Workspace::kAlignment * Workspace::kAlignment;
}

}  // namespace

void Workspace::free_blocks() {
  for (auto* blocks : {&blocks_, &outgrown_}) {
    for (const Block& block : *blocks) {
      if (block.memory != nullptr) allocator_.deallocate(block.memory);
    }
    blocks->clear();
  }
}

void Workspace::release() {
  for (auto& [op, peak] : last_peaks_) {
    if (op == op_ && peak_ > 0) peak = peak_;
  }
  free_blocks();
  peak_ = 0;
  keep_outgrown_ = false;
}

size_t& Workspace::last_peak() {
  for (auto& [op, peak] : last_peaks_) {
    if (op == op_) return peak;
  }
  return last_peaks_.emplace_back(op_, 0).second;
}

size_t Workspace::bytes_held() const {
  size_t bytes = 0;
  for (const auto* blocks : {&blocks_, &outgrown_}) {
    for (const Block& block : *blocks) bytes += block.size;
  }
  return bytes;
}

// Blocks are filled in order and only ever grow, so the same requests find the same places again.
Memory<void> Workspace::reserve_bytes(size_t bytes) {
  bytes = aligned(std::max<size_t>(bytes, 1));
  if (top_.used > 0 && top_.used + bytes > blocks_[top_.block].size) {
    ++top_.block;
    top_.used = 0;
  }
  if (top_.block == blocks_.size()) blocks_.emplace_back();
  Block& block = blocks_[top_.block];
  if (block.size < bytes) {
    // The guess is used up, so that a failure to allocate it does not repeat in every call.
    grow(block, std::max(bytes, top_.block == 0 ? std::exchange(last_peak(), 0) : 0));
  }
  const auto address = reinterpret_cast<uintptr_t>(block.memory);
  const size_t start = (buffers_are_addresses_ ? aligned(address) - address : 0) + top_.used;
  top_.used += bytes;
  top_.total += bytes;
  peak_ = std::max(peak_, top_.total);
  return {block.memory, static_cast<int64_t>(start)};
}

void Workspace::grow(Block& block, size_t bytes) {
  // If outgrown blocks are kept, doubling keeps their sum below the size of the newest.
  const size_t size = std::max({bytes, kSmallestBlock, keep_outgrown_ ? 2 * block.size : 0});
  if (block.memory != nullptr && keep_outgrown_) {
    outgrown_.push_back(block);
  } else if (block.memory != nullptr) {
    allocator_.deallocate(block.memory);
  }
  block = {};
  block.memory = allocator_.allocate(size + kAlignment);
  if (block.memory == nullptr) throw std::bad_alloc();
  block.size = size;
}

}  // namespace logitkit
