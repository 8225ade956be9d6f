// topk and its gradient as their kernels receive them.
#pragma once

#include <cstdint>

#include "core/fault.h"
#include "math/axis.h"

namespace logitkit {

struct TopkProblem {
  enum Operand { kInput, kValues, kIndices, kOperands };

  int64_t size;
  int64_t k;
  AxisTensor<const void> input;
  AxisTensor<void> values;  // May be absent.
  AxisTensor<int64_t> indices;
  Layout<kOperands> rows;

  LK_HOST_DEVICE void write(const Offsets<kOperands>& at, int64_t place, int64_t index) const {
    indices.data[at[kIndices] + place * indices.stride] = index;
    if (values.data == nullptr) return;
    copy_float(input.data, at[kInput] + index * input.stride, values.data,
               at[kValues] + place * values.stride, input.dtype);
  }
};

struct TopkBackwardProblem {
  enum Operand { kIndices, kUpstream, kGrad, kOperands };

  int64_t size;
  const int64_t* indices;
  const void* upstream;
  AxisTensor<void> grad;
  Layout<1> whole_grad;
  Layout<kOperands> picks;  // In the shape of `indices`; kGrad stays at the start of its row.
  FaultSink faults;

  LK_HOST_DEVICE void scatter(int64_t pick) const { scatter(pick, picks.offsets(pick)); }

  LK_HOST_DEVICE void scatter(int64_t pick, const Offsets<kOperands>& at) const {
    const int64_t index = indices[at[kIndices]];
    if (index < 0 || index >= size) return faults.report(pick, index);
    copy_float(upstream, at[kUpstream], grad.data, at[kGrad] + index * grad.stride, grad.dtype);
  }
};

}  // namespace logitkit
