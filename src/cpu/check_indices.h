#pragma once

#include "core/runtime.h"
#include "math/ids.h"

namespace logitkit::cpu {

void check_indices(Runtime& runtime, const CheckIndicesProblem& problem);

}  // namespace logitkit::cpu
