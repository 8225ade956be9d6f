// The widest word in which a GPU kernel may move some elements.
#pragma once

#include <cstdint>

#include "core/layout.h"

namespace logitkit {

// Finds the widest access, up to 16 bytes, that divides every address and stride that it is shown.
class Alignment {
 public:
  Alignment& see(int64_t bytes) {
    bits_ |= static_cast<uint64_t>(bytes);
    return *this;
  }
  Alignment& see_address(const void* address) {
    bits_ |= reinterpret_cast<uintptr_t>(address);
    return *this;
  }
  // The strides of the first `axes` axes, in units of `bytes`.
  template <int N>
  Alignment& see(const Layout<N>& layout, int operand, int axes, int64_t bytes = 1) {
    for (int axis = 0; axis < axes; ++axis) see(layout.strides[axis][operand] * bytes);
    return *this;
  }

  int bytes() const { return static_cast<int>(bits_ & (~bits_ + 1)); }

 private:
  uint64_t bits_ = 16;
};

}  // namespace logitkit
