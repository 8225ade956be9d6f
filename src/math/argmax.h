// argmax, argmin and count_nan as their kernels receive them.
#pragma once

#include <cstdint>

#include "math/axis.h"
#include "math/order.h"

namespace logitkit {

enum class Search : uint8_t { kLargest, kSmallest, kCountNaN };

struct ArgmaxProblem {
  enum Operand { kInput, kValues, kIndices, kOperands };

  Search search;
  DType dtype;
  const void* input;
  void* values;      // May be null.
  int64_t* indices;  // Or counts.
  Layout<kOperands> rows;
  Layout<1> along;  // The reduced axes: more than one only where there is a single row.
  bool axis_is_inner;

  // What was found in a part of a row is a Ranked. For kCountNaN its index is the count.
  template <class Real>
  LK_HOST_DEVICE Ranked found(Real value, int64_t index) const {
    if (search == Search::kCountNaN) return {0, value != value ? 1 : 0};
    return {order_key(search == Search::kLargest ? value : -value), index};
  }

  LK_HOST_DEVICE Ranked merge(const Ranked& a, const Ranked& b) const {
    return search == Search::kCountNaN ? Ranked{0, a.index + b.index} : first_of(a, b);
  }

  LK_HOST_DEVICE void write(const Offsets<kOperands>& at, int64_t index) const {
    indices[at[kIndices]] = index;
    if (values == nullptr) return;
    copy_float(input, at[kInput] + index * along.inner_stride(0), values, at[kValues], dtype);
  }
};

}  // namespace logitkit
