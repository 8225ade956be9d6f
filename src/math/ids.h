// What makes an id valid, ignored or bad.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/fault.h"
#include "core/layout.h"
#include "core/portable.h"

namespace logitkit {

// Judges ids as load_integer returns them.
struct IdRule {
  int64_t bound;
  int64_t ignore_index;
  bool ignores;

  // Ids compare by value: no unsigned id equals a negative ignore_index, though a uint64's bits
  // may.
  static IdRule of(const FaultSite& site) {
    const bool reachable = site.ignore_index >= 0 || !is_unsigned(site.dtype);
    return {site.bound, site.ignore_index, site.has_ignore_index && reachable};
  }

  LK_HOST_DEVICE bool in_range(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(bound);
  }
  // Without short circuits, so that loops over ids vectorise.
  LK_HOST_DEVICE bool is_ignored(int64_t id) const { return (id == ignore_index) & ignores; }
  LK_HOST_DEVICE bool is_counted(int64_t id) const { return in_range(id) & !is_ignored(id); }
  LK_HOST_DEVICE bool is_bad(int64_t id) const { return !in_range(id) & !is_ignored(id); }
};

struct CheckIndicesProblem {
  const void* ids;
  DType dtype;
  Layout<1> layout;
  IdRule rule;
  FaultSink faults;
};

}  // namespace logitkit
