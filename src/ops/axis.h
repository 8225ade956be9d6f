// Checks that the operators along one axis share.
#pragma once

#include "ops/call.h"
#include "problems/operands.h"

namespace logitkit {

// Views a tensor of shape () as one of shape (1). Any other is returned as it is.
template <class Void>
BasicView<Void> with_an_axis(BasicView<Void> view) {
  if (view.rank() == 0) view.shape = view.strides = {1};
  return view;
}

// An axis of one element may have any stride, which could overflow in a kernel's prefetch.
template <class Void>
int64_t stride_along(const BasicView<Void>& view, int axis) {
  return view.shape[axis] == 1 ? 1 : view.strides[axis];
}

template <class Void>
AxisTensor<Void> along_axis(const BasicView<Void>& view, int axis) {
  return {memory_of(view), view.dtype, stride_along(view, axis)};
}

// The same for a tensor whose dtype has been checked to be that of T.
template <class T>
AxisTensor<T> along_axis_as(const View& view, int axis) {
  return {memory_of(view).as<T>(), view.dtype, stride_along(view, axis)};
}

// The shape of a checked tensor without its last axis, which it must have.
Dims positions_of(const Call& call, const Named& rows);

// Checks a tensor that has `shape` without `axis`, or with it at size 1.
void check_reduced(const Call& call, const char* name, const ConstView& view, DType dtype,
                   const Dims& shape, int axis);

// Call::output for the result of reducing `axis` of `input`. It lacks that axis or has it at
// size 1.
View reduced_output(const Call& call, const char* name, const View& given, DType dtype,
                    const ConstView& input, int axis);

// The same for a reduction over all axes. The result has shape (), or every axis at size 1.
View fully_reduced_output(const Call& call, const char* name, const View& given, DType dtype,
                          const ConstView& input);

// The strides of a reduced_output, with `axis` dropped if it is present.
Dims strides_of_rows(const ConstView& reduced, const ConstView& input, int axis);

// Whether `axis` has the shortest stride, which decides between the row and the panel kernels. Axes
// of size 1 count too, so that a single row takes the same kernel, and gives the same bits, as in
// its batch.
bool is_inner_axis(const ConstView& view, int axis);

}  // namespace logitkit
