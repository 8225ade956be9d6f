#pragma once

#include "core/runtime.h"
#include "math/sample.h"

namespace logitkit::cuda {

void sample(Runtime& runtime, const SampleProblem& problem);
void write_logprobs(Runtime& runtime, const LogprobsProblem& problem);

}  // namespace logitkit::cuda
