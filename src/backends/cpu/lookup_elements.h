// Lookups of single elements on the CPU.
#pragma once

#include "core/runtime.h"
#include "rules/lookup.h"

namespace logitkit::cpu {

// For items of an element's size, whose places have one axis.
void look_up_elements(Runtime& runtime, const LookupProblem& problem);

// A gradient whose terms are added where they fall.
void add_elements(Runtime& runtime, const LookupBackwardProblem& problem);

// Reports a bad id, and fills the `bytes` of its item.
__attribute__((cold)) void refuse_item(const LookupProblem& problem, int64_t position, int64_t id,
                                       char* to, int64_t bytes);

}  // namespace logitkit::cpu
