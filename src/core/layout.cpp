#include "core/layout.h"

namespace logitkit {

std::optional<int64_t> checked_element_count(const Dims& shape) {
  int64_t product = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    empty = empty || size == 0;
    if (size < 0 || (size > 0 && __builtin_mul_overflow(product, size, &product))) return {};
  }
  return empty ? 0 : product;
}

int64_t element_count(const Dims& shape) {
  int64_t product = 1;
  for (const int64_t size : shape) product *= size;
  return product;
}

Dims without_axis(const Dims& dims, int axis) {
  Dims rest;
  for (int i = 0; i < dims.size(); ++i) {
    if (i != axis) rest.push_back(dims[i]);
  }
  return rest;
}

bool is_contiguous(const ConstView& view) {
  const Layout<1> layout = fold_layout<1>(view.shape, {view.strides});
  return layout.count <= 1 || (layout.rank == 1 && layout.inner_stride(0) == 1);
}

std::optional<Dims> broadcast_strides(const ConstView& view, const Dims& shape) {
  const int added = shape.size() - view.rank();
  if (added < 0) return {};
  Dims strides;
  for (int axis = 0; axis < shape.size(); ++axis) {
    const int64_t size = axis < added ? 1 : view.shape[axis - added];
    if (size != 1 && size != shape[axis]) return {};
    strides.push_back(size == 1 ? 0 : view.strides[axis - added]);
  }
  return strides;
}

}  // namespace logitkit
