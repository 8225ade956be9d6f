#pragma once

#include "core/runtime.h"
#include "math/softmax.h"

namespace logitkit::cuda {

void softmax(Runtime& runtime, const SoftmaxProblem& problem);

}  // namespace logitkit::cuda
