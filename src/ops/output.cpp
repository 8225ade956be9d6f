#include "ops/output.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <tuple>

namespace logitkit {
namespace {

// A placeholder's `data` points here, which no caller's view can. Its `offset` is the address of
// the PendingOutput.
char placeholder_tag;

}  // namespace

View PendingOutput::placeholder(const Dims& shape) {
  return {.data = &placeholder_tag, .shape = shape, .offset = reinterpret_cast<intptr_t>(this)};
}

PendingOutput* PendingOutput::behind(const ConstView& view) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return view.data == &placeholder_tag ? reinterpret_cast<PendingOutput*>(view.offset) : nullptr;
}

Dims dense_strides_like(const Dims& shape, const Dims& strides) {
  Dims dense = contiguous_strides(shape);
  if (dense == strides) return dense;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (strides[axis] == 0 && shape[axis] > 1) return dense;
  }
  // Of two axes with equal strides the shorter lies inside, as in torch.empty_like.
  const auto depth = [&](int axis) {
    return std::tuple(std::abs(strides[axis]), shape[axis], -axis);
  };
  for (int axis = 0; axis < shape.size(); ++axis) {
    dense[axis] = 1;
    for (int inner = 0; inner < shape.size(); ++inner) {
      if (depth(inner) < depth(axis)) dense[axis] *= std::max<int64_t>(shape[inner], 1);
    }
  }
  return dense;
}

}  // namespace logitkit
