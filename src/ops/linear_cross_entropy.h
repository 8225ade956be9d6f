// The internal form of the fused head, for the bindings.
#pragma once

#include <optional>

#include "ops/linear_head.h"

namespace logitkit {

struct LinearCrossEntropyRequest {
  LinearHead head;
  ConstView target;
  std::optional<View> loss{};
  NumberOrView upstream = 1.0;
  std::optional<TokenStats> stats{};
};

void linear_cross_entropy_call(Context& context, const char* op, LinearCrossEntropyRequest request,
                               const CrossEntropyOptions& options);

}  // namespace logitkit
