// A model's last layer, as every operator with a fused head takes it.
#pragma once

#include <vector>

#include "logitkit/linear_cross_entropy.h"
#include "ops/call.h"
#include "ops/vocab_parallel.h"

namespace logitkit {

// The names of a head's tensors in messages.
struct HeadNames {
  const char* input = "input";
  const char* weight = "linear_weight";
  const char* bias = "linear_bias";
};

struct LinearHead {
  ConstView input;
  ConstView weight;
  LinearOptions options{};
  LinearGrads grads{};
  // If set, `weight` holds only this rank's classes, and the gradient of `input` must be summed
  // over the ranks afterwards.
  const VocabularyShard* shard = nullptr;
  HeadNames names{};

  DType logits_dtype() const { return options.logits_dtype.value_or(input.dtype); }
  bool wants_grads() const { return grads.input || grads.linear_weight || grads.linear_bias; }
};

// Checks the head's tensors and states their gradients. Returns a view with the logits' shape and
// dtype, whose memory nothing reads.
ConstView check_head(const Call& call, LinearHead& head);

// Adds the head's tensors to a call's others, for Call::check_all_apart.
void list_tensors(const LinearHead& head, std::vector<Named>& outputs, std::vector<Named>& inputs);

}  // namespace logitkit
