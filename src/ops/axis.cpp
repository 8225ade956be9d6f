#include "ops/axis.h"

#include <algorithm>
#include <cstdlib>

namespace logitkit {

void check_tensor(const Call& call, const char* name, const ConstView& view, DType dtype,
                  const Dims& shape) {
  call.check_view(name, view);
  call.check_dtype(name, view, dtype);
  call.check_shape(name, view, shape);
}

Dims check_reduced(const Call& call, const char* name, const ConstView& view, DType dtype,
                   const Dims& shape, int axis) {
  const bool keeps_axis = view.rank() == shape.size();
  Dims kept = shape;
  kept[axis] = 1;
  check_tensor(call, name, view, dtype, keeps_axis ? kept : without_axis(shape, axis));
  return keeps_axis ? without_axis(view.strides, axis) : view.strides;
}

bool is_inner_axis(const ConstView& view, int axis) {
  const int64_t own = std::abs(view.strides[axis]);
  return std::none_of(view.strides.begin(), view.strides.end(),
                      [&](int64_t stride) { return stride != 0 && std::abs(stride) < own; });
}

}  // namespace logitkit
