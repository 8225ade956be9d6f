#include "core/workspace.h"

#include <algorithm>

namespace logitkit {
namespace {

constexpr size_t kSmallestBlock = size_t{1} << 16;

size_t aligned(size_t value) {
  return (value + Workspace::kAlignment - 1) / Workspace::kAlignment * Workspace::kAlignment;
}

}  // namespace

void Workspace::release() {
  for (auto* blocks : {&blocks_, &outgrown_}) {
    for (const Block& block : *blocks) {
      if (block.memory != nullptr) allocator_.deallocate(block.memory);
    }
    blocks->clear();
  }
  keep_outgrown_ = false;
}

size_t Workspace::bytes_held() const {
  size_t bytes = 0;
  for (const auto* blocks : {&blocks_, &outgrown_}) {
    for (const Block& block : *blocks) bytes += block.size;
  }
  return bytes;
}

// Blocks are filled in order and only ever grow, so the same requests find the same places again.
void* Workspace::take_bytes(size_t bytes) {
  bytes = aligned(std::max<size_t>(bytes, 1));
  if (used_ > 0 && used_ + bytes > blocks_[block_].size) {
    ++block_;
    used_ = 0;
  }
  if (block_ == blocks_.size()) blocks_.emplace_back();
  Block& block = blocks_[block_];
  if (block.size < bytes) grow(block, bytes);
  const auto address = reinterpret_cast<uintptr_t>(block.memory);
  void* taken = static_cast<char*>(block.memory) + (aligned(address) - address) + used_;
  used_ += bytes;
  return taken;
}

void Workspace::grow(Block& block, size_t bytes) {
  // Doubling bounds the sum of the outgrown blocks.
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
