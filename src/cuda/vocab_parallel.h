#pragma once

#include "core/runtime.h"
#include "math/vocab_parallel.h"

namespace logitkit::cuda {

void merge_slices(Runtime& runtime, const SliceMerge& merge);

}  // namespace logitkit::cuda
