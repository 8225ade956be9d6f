// Whether views share memory. Interleaved views, such as two halves of each row, do not.
#pragma once

#include "logitkit/tensor.h"

namespace logitkit {

// Both take checked views, and answer true for the rare strides that are too tangled to decide.
bool overlaps(const ConstView& a, const ConstView& b);
bool overlaps_itself(const ConstView& view);

// The same elements at the same positions.
bool is_same_view(const ConstView& a, const ConstView& b);

}  // namespace logitkit
