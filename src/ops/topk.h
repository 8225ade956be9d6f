// Lets another operator run topk within its own call.
#pragma once

#include <optional>

#include "ops/call.h"

namespace logitkit {

// The arguments must have been checked, and have at least one axis. k is `indices.shape[axis]`.
void run_topk(const Call& call, const ConstView& input, const std::optional<View>& values,
              const View& indices, int axis);

}  // namespace logitkit
