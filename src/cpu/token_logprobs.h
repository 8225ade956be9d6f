#pragma once

#include "core/runtime.h"
#include "math/token_logprobs.h"

namespace logitkit::cpu {

void token_logprobs(Runtime& runtime, const TokenLogprobsProblem& problem);

}  // namespace logitkit::cpu
