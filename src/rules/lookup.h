// From an id to its place in a table, and the order in which a place's gradient is summed.
#pragma once

#include <cmath>
#include <cstdint>

#include "problems/lookup.h"
#include "rules/ids.h"

namespace logitkit {

LK_HOST_DEVICE int64_t place_of(const IdAxis& axis, int64_t id) {
  return place_of(id, axis.size(), axis.wrap);
}

LK_HOST_DEVICE int64_t place_offset(const IdAxis& axis, int64_t place) {
  return axis.places.rank == 1 ? place * axis.places.strides[0][0] : axis.places.offsets(place)[0];
}

LK_HOST_DEVICE void report_id(const IdAxis& axis, int64_t position, int64_t id) {
  axis.faults.report(position, id, axis.dim);
}

// Kernels that sort the gradient's terms by place sum each place's terms as a tree: in groups of
// this many, and then the groups' sums in the same way. A very frequent id can then be shared among
// a whole GPU, and the rounding error grows more slowly than in one long sum.
inline constexpr int64_t kTermsInGroup = 64;
inline constexpr int kGroupLevels = 2;

LK_HOST_DEVICE constexpr int64_t terms_at_level(int level) {
  int64_t terms = 1;
  for (int i = 0; i < level; ++i) terms *= kTermsInGroup;
  return terms;
}

}  // namespace logitkit
