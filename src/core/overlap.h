// Whether views share memory. Views that interleave, such as the two halves of each row, do not.
#pragma once

#include <cstdint>

#include "logitkit/tensor.h"

namespace logitkit {

// The address of a view's first element, or its offset if buffers are handles and not addresses.
inline uintptr_t start_of(const ConstView& view, bool buffers_are_addresses) {
  const uintptr_t base = buffers_are_addresses ? reinterpret_cast<uintptr_t>(view.data) : 0;
  return base + static_cast<uintptr_t>(view.offset);
}

// Both take views that have been checked. For the rare strides that a bounded search cannot decide,
// they answer true.
bool overlaps(const ConstView& a, const ConstView& b, bool buffers_are_addresses);
bool overlaps_itself(const ConstView& view);

// Whether both have the same buffer and offset, and each index names the same element in both.
bool is_same_view(const ConstView& a, const ConstView& b);

}  // namespace logitkit
