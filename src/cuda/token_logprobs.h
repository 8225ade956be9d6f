#pragma once

#include "core/runtime.h"
#include "math/token_logprobs.h"

namespace logitkit::cuda {

void token_logprobs(Runtime& runtime, const TokenLogprobsProblem& problem);

}  // namespace logitkit::cuda
