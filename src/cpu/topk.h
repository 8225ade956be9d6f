#pragma once

#include "core/runtime.h"
#include "math/topk.h"

namespace logitkit::cpu {

void topk(Runtime& runtime, const TopkProblem& problem);
void topk_backward(Runtime& runtime, const TopkBackwardProblem& problem);

}  // namespace logitkit::cpu
