#pragma once

#include "core/runtime.h"
#include "math/cross_entropy.h"

namespace logitkit::cpu {

void cross_entropy(Runtime& runtime, const CrossEntropyProblem& problem);

}  // namespace logitkit::cpu
