#pragma once

#include "core/runtime.h"
#include "math/compare.h"

namespace logitkit::cpu {

Differences compare(Runtime& runtime, const CompareProblem& problem);

}  // namespace logitkit::cpu
