#pragma once

#include "core/runtime.h"
#include "math/ids.h"

namespace logitkit::cuda {

void check_indices(Runtime& runtime, const CheckIndicesProblem& problem);

}  // namespace logitkit::cuda
