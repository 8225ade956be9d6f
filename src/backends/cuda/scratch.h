// Lets a kernel take all of its scratch arrays with one request to the workspace.
#pragma once

#include <cstdint>
#include <new>
#include <utility>

#include "core/layout.h"
#include "core/workspace.h"

namespace logitkit::cuda {

class Scratch {
 public:
  // Calls `take_arrays(scratch)` twice: first to add up the sizes, when every array is null, and
  // then to hand out the parts of one block.
  template <class TakeArrays>
  static void lay_out(Workspace& workspace, const TakeArrays& take_arrays) {
    Scratch scratch;
    take_arrays(scratch);
    if (scratch.used_ == 0) return;
    scratch.block_ = workspace.take<char>(std::exchange(scratch.used_, 0));
    take_arrays(scratch);
  }

  template <class T>
  T* take(int64_t count) {
    constexpr auto kAlignment = static_cast<int64_t>(Workspace::kAlignment);
    if (count > (INT64_MAX - kAlignment - used_) / int64_t{sizeof(T)}) throw std::bad_alloc();
    void* const array = block_ != nullptr ? block_ + used_ : nullptr;
    used_ += ceil_div(count * int64_t{sizeof(T)}, kAlignment) * kAlignment;
    return static_cast<T*>(array);
  }

 private:
  char* block_ = nullptr;
  int64_t used_ = 0;
};

}  // namespace logitkit::cuda
