// The softmax family's row statistics within another operator's call.
#pragma once

#include "ops/call.h"

namespace logitkit {

// For checked logits with their classes last. Returns workspace that holds two numbers for each
// row: its largest logit, and the logsumexp of the differences from that.
Memory<const double> row_normalizers(const Call& call, const ConstView& logits);

}  // namespace logitkit
