// Solves problems on Metal's memory with the CPU's kernels. The sampler and topk always do, because
// a draw needs float64 and subnormal numbers. Everything does where the kernels fail their
// self-test.
#pragma once

#include "backend.h"

namespace logitkit::metal {

// Sets every entry of the back end.
void use_cpu(Backend& backend);

void softmax_through_cpu(Runtime& runtime, const SoftmaxProblem& problem);
void token_logprobs_through_cpu(Runtime& runtime, const TokenLogprobsProblem& problem);
void cross_entropy_through_cpu(Runtime& runtime, const CrossEntropyProblem& problem);

}  // namespace logitkit::metal
