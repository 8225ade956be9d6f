// topk within another operator's call.
#pragma once

#include <optional>

#include "ops/call.h"

namespace logitkit {

// The arguments are checked, and have an axis. k is the size of `indices` on it.
void run_topk(const Call& call, const ConstView& input, const std::optional<View>& values,
              const View& indices, int axis);

}  // namespace logitkit
