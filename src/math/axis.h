// A tensor as the operators that work along one axis see it.
#pragma once

#include <cstdint>

#include "core/layout.h"
#include "core/portable.h"
#include "math/number.h"

namespace logitkit {

template <class Void>
struct AxisTensor {
  Void* data;  // Null if the tensor is absent.
  DType dtype;
  int64_t stride;  // Along the axis.
};

// Layout::offsets for one operand.
template <int N>
LK_HOST_DEVICE int64_t offset_of(const Layout<N>& layout, int operand, int64_t index) {
  int64_t offset = 0;
  for (int axis = layout.rank - 1; axis > 0; --axis) {
    const int64_t outer = index / layout.shape[axis];
    offset += (index - outer * layout.shape[axis]) * layout.strides[axis][operand];
    index = outer;
  }
  return offset + index * layout.strides[0][operand];
}

// Keeps the bits, so that a selected -0 or NaN is the one that was given.
LK_HOST_DEVICE void copy_float(const void* from, int64_t from_offset, void* to, int64_t to_offset,
                               DType dtype) {
  visit_float(dtype, [&](auto type) {
    using T = decltype(type);
    static_cast<T*>(to)[to_offset] = static_cast<const T*>(from)[from_offset];
  });
}

}  // namespace logitkit
