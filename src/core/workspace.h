// Scratch memory on a context's device. It is kept between calls, so a repeated call allocates
// nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>
#include <vector>

#include "core/memory.h"
#include "logitkit/context.h"

namespace logitkit {

class Workspace {
 public:
  // Suits every vector load, and cuBLAS.
  static constexpr size_t kAlignment = 256;

  // On destruction, frees for reuse all that was taken since its construction.
  class Scope {
   public:
    explicit Scope(Workspace& workspace) : workspace_(workspace), top_(workspace.top_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { workspace_.top_ = top_; }

   private:
    friend class Workspace;
    struct Top {
      size_t block = 0;
      size_t used = 0;   // Bytes of that block.
      size_t total = 0;  // Bytes of all blocks, without the unused ends.
    };

    Workspace& workspace_;
    Top top_;
  };

  // An allocator's buffers that are handles, and not addresses, count as aligned.
  Workspace(Allocator allocator, bool buffers_are_addresses)
      : allocator_(std::move(allocator)), buffers_are_addresses_(buffers_are_addresses) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() { free_blocks(); }

  // Uninitialised memory that lasts until the innermost Scope ends. Throws std::bad_alloc.
  template <class T>
  Memory<T> reserve(int64_t count) {
    int64_t bytes = 0;
    if (count < 0 || __builtin_mul_overflow(count, sizeof(T), &bytes)) throw std::bad_alloc();
    return reserve_bytes(static_cast<size_t>(bytes)).as<T>();
  }

  // The same as a pointer, for the kernels of a back end whose buffers are addresses.
  template <class T>
  T* take(int64_t count) {
    return reserve<T>(count).address();
  }

  // From now on a block that is replaced by a larger one stays allocated, because a captured graph
  // may point into it.
  void keep_outgrown_blocks() { keep_outgrown_ = true; }

  // Names the operator whose call begins. `op` is a string literal.
  void begin_call(const char* op) { op_ = op; }

  // Returns all memory to the allocator, between calls. It remembers the most that the last call
  // used at once, so that the next call of that operator asks the allocator only once.
  void release();

  size_t bytes_held() const;

 private:
  struct Block {
    void* memory = nullptr;
    size_t size = 0;  // Usable bytes, from the first aligned address.
  };

  Memory<void> reserve_bytes(size_t bytes);
  void grow(Block& block, size_t bytes);
  void free_blocks();
  size_t& last_peak();

  Allocator allocator_;
  bool buffers_are_addresses_;
  std::vector<Block> blocks_;
  std::vector<Block> outgrown_;
  Scope::Top top_;
  bool keep_outgrown_ = false;
  const char* op_ = nullptr;
  size_t peak_ = 0;
  std::vector<std::pair<const char*, size_t>> last_peaks_;
};

}  // namespace logitkit
