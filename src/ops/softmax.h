// Lets another operator compute softmax's row statistics within its own call.
#pragma once

#include "ops/call.h"

namespace logitkit {

// The logits must have been checked, and have their classes last. Returns workspace with two
// numbers for each row: m = max(x), and log(sum(exp(x - m))).
Memory<const double> row_normalizers(const Call& call, const ConstView& logits);

}  // namespace logitkit
