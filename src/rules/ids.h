// Whether an id is counted, ignored or bad. The id has been cast to int64_t, and `range` has the
// fields of IdRange. Metal compiles this file too, so it keeps to the limits of formulas.h.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace logitkit {

template <class Range>
LK_HOST_DEVICE bool in_range(LK_SETTINGS Range& range, int64_t id) {
  return static_cast<uint64_t>(id) < static_cast<uint64_t>(range.bound);
}

// These use & and not &&, so that loops over ids vectorise.
template <class Range>
LK_HOST_DEVICE bool is_ignored(LK_SETTINGS Range& range, int64_t id) {
  return (id == range.ignore_index) & range.ignores;
}

template <class Range>
LK_HOST_DEVICE bool is_counted(LK_SETTINGS Range& range, int64_t id) {
  return in_range(range, id) & !is_ignored(range, id);
}

template <class Range>
LK_HOST_DEVICE bool is_bad(LK_SETTINGS Range& range, int64_t id) {
  return !in_range(range, id) & !is_ignored(range, id);
}

// The place that `id` selects among `size`, or -1 if it is bad. `wrap` is as in IdAxis.
LK_HOST_DEVICE int64_t place_of(int64_t id, int64_t size, int64_t wrap) {
  const int64_t place = id < 0 ? id + wrap : id;
  return static_cast<uint64_t>(place) < static_cast<uint64_t>(size) ? place : -1;
}

}  // namespace logitkit
