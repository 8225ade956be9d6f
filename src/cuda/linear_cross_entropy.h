#pragma once

#include "core/runtime.h"
#include "math/linear_cross_entropy.h"

namespace logitkit::cuda {

void run_step(Runtime& runtime, const TokenChoice& choice);
void run_step(Runtime& runtime, const RowCopy& copy);
void run_step(Runtime& runtime, const TokenSum& sum);

}  // namespace logitkit::cuda
