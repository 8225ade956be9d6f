// topk and its gradient.
#pragma once

#include <cstdint>

#include "problems/operands.h"

namespace logitkit {

struct TopkProblem {
  enum Operand { kInput, kValues, kIndices, kOperands };

  int64_t size;
  int64_t k;
  AxisTensor<const void> input;
  AxisTensor<void> values;  // May be absent.
  AxisTensor<int64_t> indices;
  Layout<kOperands> rows;
};

// Clears `grad`, and then grad[row, indices[row, i]] = upstream[row, i].
struct TopkBackwardProblem {
  enum Operand { kIndices, kUpstream, kGrad, kOperands };

  int64_t size;
  Memory<const int64_t> indices;
  Memory<const void> upstream;
  AxisTensor<void> grad;
  Layout<1> whole_grad;
  Layout<kOperands> picks;  // In the shape of `indices`. kGrad's offset is that of the row's start.
  FaultSink faults;
};

}  // namespace logitkit
