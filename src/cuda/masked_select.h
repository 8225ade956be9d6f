#pragma once

#include "core/runtime.h"
#include "math/masked_select.h"

namespace logitkit::cuda {

// The counts lie in the workspace.
CountedMask count_mask(Runtime& runtime, const uint8_t* mask, const Layout<2>& layout);

void move_masked(Runtime& runtime, const MaskProblem& problem);

}  // namespace logitkit::cuda
