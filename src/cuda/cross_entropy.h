#pragma once

#include "core/runtime.h"
#include "math/cross_entropy.h"

namespace logitkit::cuda {

void cross_entropy(Runtime& runtime, const CrossEntropyProblem& problem);

}  // namespace logitkit::cuda
