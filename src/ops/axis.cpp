#include "ops/axis.h"

#include <algorithm>
#include <cstdlib>

#include "core/text.h"
#include "ops/output.h"

namespace logitkit {
namespace {

Dims reduced_shape(Dims shape, int axis, bool keeps_axis) {
  if (!keeps_axis) return without_axis(shape, axis);
  shape[axis] = 1;
  return shape;
}

}  // namespace

Dims positions_of(const Call& call, const Named& rows) {
  const Dims& shape = rows.view->shape;
  if (shape.empty()) {
    call.fail(rows.name, text(shape), text(rows.name, " has shape (), but needs an axis."));
  }
  return without_axis(shape, shape.size() - 1);
}

void check_reduced(const Call& call, const char* name, const ConstView& view, DType dtype,
                   const Dims& shape, int axis) {
  call.check_tensor(name, view, dtype, reduced_shape(shape, axis, view.rank() == shape.size()));
}

View reduced_output(const Call& call, const char* name, const View& given, DType dtype,
                    const ConstView& input, int axis) {
  const Dims shape = with_an_axis(input).shape;
  const PendingOutput* pending = PendingOutput::behind(given);
  const bool keeps_axis =
      pending != nullptr ? pending->keeps_axes && input.rank() > 0 : given.rank() == shape.size();
  return call.output(name, given, dtype, reduced_shape(shape, axis, keeps_axis));
}

View fully_reduced_output(const Call& call, const char* name, const View& given, DType dtype,
                          const ConstView& input) {
  const PendingOutput* pending = PendingOutput::behind(given);
  const bool keeps_axes = pending != nullptr ? pending->keeps_axes : given.rank() > 0;
  Dims ones;
  while (keeps_axes && ones.size() < input.rank()) ones.push_back(1);
  return call.output(name, given, dtype, ones);
}

Dims strides_of_rows(const ConstView& reduced, const ConstView& input, int axis) {
  return reduced.rank() >= input.rank() ? without_axis(reduced.strides, axis) : reduced.strides;
}

bool is_inner_axis(const ConstView& view, int axis) {
  const int64_t own = std::abs(view.strides[axis]);
  return std::none_of(view.strides.begin(), view.strides.end(),
                      [&](int64_t stride) { return stride != 0 && std::abs(stride) < own; });
}

}  // namespace logitkit
