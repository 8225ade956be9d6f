// The one call behind sample, sample_with_logprobs, sampling_probs and Sampler.
#pragma once

#include <optional>

#include "logitkit/sample.h"
#include "ops/call.h"

namespace logitkit {

// What a call writes: `outputs`, or `probs`.
struct SampleTargets {
  std::optional<SampleOutputs> outputs{};
  std::optional<View> probs{};
  bool counts_steps = false;  // Set by a Sampler, whose errors name the step.
  bool keeps_ties = false;  // As in SampleProblem. Only the integration with transformers sets it.
};

// Checks the logits, and returns their shape without the last axis.
Dims check_sampled_logits(const Call& call, const ConstView& logits);

void run_sample(Call& call, const ConstView& logits, SampleTargets targets,
                const SampleOptions& options);

// 64 bits from the operating system. No state is kept that a forked child could share.
uint64_t fresh_seed(const Call& call);

}  // namespace logitkit
