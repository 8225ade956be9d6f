// argmax, argmin, max, min and count_nan.
#pragma once

#include <cstdint>

#include "problems/operands.h"

namespace logitkit {

enum class Search : uint8_t { kLargest, kSmallest, kCountNaN };

struct ArgmaxProblem {
  enum Operand { kInput, kValues, kIndices, kOperands };

  Search search;
  DType dtype;
  Memory<const void> input;
  Memory<void> values;      // Null unless the values are wanted too.
  Memory<int64_t> indices;  // For kCountNaN, the counts.
  Layout<kOperands> rows;
  Layout<1> along;  // The reduced axes. There are several only if the whole tensor is one row.
  bool axis_is_inner;
};

}  // namespace logitkit
