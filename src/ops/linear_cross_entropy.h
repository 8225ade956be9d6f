// The internal form of the fused head, for the bindings.
#pragma once

#include <optional>

#include "logitkit/linear_cross_entropy.h"
#include "ops/vocab_parallel.h"

namespace logitkit {

// What every form of the fused head is given.
struct LinearHead {
  ConstView input;
  ConstView weight;
  LinearOptions options{};
  LinearGrads grads{};
  // If set, `weight` holds only this rank's classes, and the gradient of `input` must be summed
  // over the ranks afterwards.
  const VocabularyShard* shard = nullptr;
};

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
