// Scratch memory on a context's device, kept so that a repeated call allocates nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>
#include <vector>

#include "logitkit/context.h"

namespace logitkit {

class Workspace {
 public:
  // Suits every vector load, and cuBLAS.
  static constexpr size_t kAlignment = 256;

  // Gives back, when it ends, all that was taken since it began.
  class Scope {
   public:
    explicit Scope(Workspace& workspace)
        : workspace_(workspace), block_(workspace.block_), used_(workspace.used_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      workspace_.block_ = block_;
      workspace_.used_ = used_;
    }

   private:
    Workspace& workspace_;
    size_t block_;
    size_t used_;
  };

  explicit Workspace(Allocator allocator) : allocator_(std::move(allocator)) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() { release(); }

  // Uninitialised memory that lasts until the innermost Scope ends. Throws std::bad_alloc.
  template <class T>
  T* take(int64_t count) {
    int64_t bytes = 0;
    if (count < 0 || __builtin_mul_overflow(count, sizeof(T), &bytes)) throw std::bad_alloc();
    return static_cast<T*>(take_bytes(static_cast<size_t>(bytes)));
  }

  // From now on an outgrown block stays allocated, because a captured graph may point into it.
  void keep_outgrown_blocks() { keep_outgrown_ = true; }

  // Between calls: returns all memory to the allocator.
  void release();

  size_t bytes_held() const;

 private:
  struct Block {
    void* memory = nullptr;
    size_t size = 0;  // Usable from the first aligned address.
  };

  void* take_bytes(size_t bytes);
  void grow(Block& block, size_t bytes);

  Allocator allocator_;
  std::vector<Block> blocks_;
  std::vector<Block> outgrown_;
  size_t block_ = 0;
  size_t used_ = 0;
  bool keep_outgrown_ = false;
};

}  // namespace logitkit
