#include "core/overlap.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>

#include "core/layout.h"

namespace logitkit {
namespace {

// Slices and transposes are decided in a few steps; this bounds the search for hostile strides.
constexpr int kSearchSteps = 1 << 16;

// The byte offsets that can be written as a sum of stride * count, each count in [0, most].
class Lattice {
 public:
  void add(int64_t stride, int64_t most) {
    if (stride == 0 || most == 0) return;
    stride = std::abs(stride);
    span_ += stride * most;
    int at = 0;
    while (at < size_ && terms_[at].stride > stride) ++at;
    if (at == size_ || terms_[at].stride != stride) {
      for (int i = size_++; i > at; --i) terms_[i] = terms_[i - 1];
      terms_[at] = {stride, 0};
    }
    terms_[at].most += most;
  }

  bool may_reach(int64_t low, int64_t high) {
    steps_ = kSearchSteps;
    return search(0, span_, low, high);
  }

 private:
  struct Term {
    int64_t stride;
    int64_t most;
  };

  // NOLINTNEXTLINE(misc-no-recursion): one level for each axis.
  bool search(int first, int64_t span, int64_t low, int64_t high) {
    if (high < 0 || low > span) return false;
    if (first == size_ || --steps_ < 0) return true;
    const auto [stride, most] = terms_[first];
    const int64_t rest = span - stride * most;
    const int64_t last = std::min(most, high / stride);
    for (int64_t n = low > rest ? ceil_div(low - rest, stride) : 0; n <= last; ++n) {
      if (search(first + 1, rest, low - n * stride, high - n * stride)) return true;
    }
    return false;
  }

  std::array<Term, 2 * size_t{kMaxRank}> terms_{};
  int size_ = 0;
  int64_t span_ = 0;
  int steps_ = 0;
};

struct Extent {
  uintptr_t first;  // Addresses of the lowest and the highest element.
  uintptr_t last;
};

Extent extent_of(const ConstView& view, int64_t element_size, uintptr_t base) {
  Extent extent{base, base};
  for (int axis = 0; axis < view.rank(); ++axis) {
    const int64_t reach = (view.shape[axis] - 1) * view.strides[axis] * element_size;
    (reach < 0 ? extent.first : extent.last) += static_cast<uintptr_t>(reach);
  }
  return extent;
}

}  // namespace

bool overlaps(const ConstView& a, const ConstView& b, bool buffers_are_addresses) {
  if (!buffers_are_addresses && a.data != b.data) return false;
  if (a.device != b.device || element_count(a.shape) == 0 || element_count(b.shape) == 0) {
    return false;
  }
  const int64_t a_size = dtype_size(a.dtype);
  const int64_t b_size = dtype_size(b.dtype);
  const Extent in_a = extent_of(a, a_size, start_of(a, buffers_are_addresses));
  const Extent in_b = extent_of(b, b_size, start_of(b, buffers_are_addresses));
  if (in_a.last + a_size <= in_b.first || in_b.last + b_size <= in_a.first) return false;

  // Walk up from a's lowest element and down from b's highest, until the two share a byte.
  Lattice steps;
  for (const ConstView* view : {&a, &b}) {
    for (int axis = 0; axis < view->rank(); ++axis) {
      steps.add(view->strides[axis] * dtype_size(view->dtype), view->shape[axis] - 1);
    }
  }
  const auto distance = static_cast<int64_t>(in_b.last - in_a.first);
  return steps.may_reach(distance - (a_size - 1), distance + (b_size - 1));
}

bool overlaps_itself(const ConstView& view) {
  if (element_count(view.shape) == 0) return false;
  // Each axis's stride must exceed the extent of all the axes with smaller strides.
  for (int axis = 0; axis < view.rank(); ++axis) {
    const int64_t stride = std::abs(view.strides[axis]);
    int64_t finer = 0;
    for (int other = 0; other < view.rank(); ++other) {
      const int64_t step = std::abs(view.strides[other]);
      if (other != axis && step <= stride) finer += step * (view.shape[other] - 1);
    }
    if (view.shape[axis] > 1 && stride <= finer) return true;
  }
  return false;
}

bool is_same_view(const ConstView& a, const ConstView& b) {
  if (a.data != b.data || a.offset != b.offset || a.dtype != b.dtype || a.shape != b.shape)
    return false;
  for (int axis = 0; axis < a.rank(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

}  // namespace logitkit
