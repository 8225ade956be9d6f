#pragma once

#include "core/runtime.h"
#include "math/softmax.h"

namespace logitkit::cpu {

void softmax(Runtime& runtime, const SoftmaxProblem& problem);

}  // namespace logitkit::cpu
