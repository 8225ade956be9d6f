#pragma once

#include "core/runtime.h"
#include "math/lookup.h"

namespace logitkit::cpu {

void lookup(Runtime& runtime, const LookupProblem& problem);

// The gradient is not empty. The list or the lines may be.
void lookup_backward(Runtime& runtime, const LookupBackwardProblem& problem);

}  // namespace logitkit::cpu
