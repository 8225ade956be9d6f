// Lookups of single elements on the CPU, as in gather, and their gradient.
#pragma once

#include "core/runtime.h"
#include "rules/lookup.h"

namespace logitkit::cpu {

// Requires is_element_size(item_bytes), and ids that index a single axis.
void look_up_elements(Runtime& runtime, const LookupProblem& problem);

// The gradient as a scatter-add, without sorting the ids.
void add_elements(Runtime& runtime, const LookupBackwardProblem& problem);

// Reports a bad id, and fills the `bytes` of its item.
__attribute__((cold)) void refuse_item(const LookupProblem& problem, int64_t position, int64_t id,
                                       char* to, int64_t bytes);

}  // namespace logitkit::cpu
