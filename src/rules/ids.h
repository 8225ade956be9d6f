// Whether an id is counted, ignored or bad. The id has been cast to int64_t.
#pragma once

#include <cmath>
#include <cstdint>

#include "problems/operands.h"

namespace logitkit {

LK_HOST_DEVICE bool in_range(const IdRange& range, int64_t id) {
  return static_cast<uint64_t>(id) < static_cast<uint64_t>(range.bound);
}

// These use & and not &&, so that loops over ids vectorise.
LK_HOST_DEVICE bool is_ignored(const IdRange& range, int64_t id) {
  return (id == range.ignore_index) & range.ignores;
}

LK_HOST_DEVICE bool is_counted(const IdRange& range, int64_t id) {
  return in_range(range, id) & !is_ignored(range, id);
}

LK_HOST_DEVICE bool is_bad(const IdRange& range, int64_t id) {
  return !in_range(range, id) & !is_ignored(range, id);
}

}  // namespace logitkit
