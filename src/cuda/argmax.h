#pragma once

#include "core/runtime.h"
#include "math/argmax.h"

namespace logitkit::cuda {

void argmax(Runtime& runtime, const ArgmaxProblem& problem);

}  // namespace logitkit::cuda
