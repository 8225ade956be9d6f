// Each Python thread has one context for each device that it has used.
#pragma once

#include "logitkit/context.h"

namespace logitkit::python {

// Returns the calling thread's context, after setting its stream, its threads and whether it defers
// checks.
Context& prepare_context(Device device, bool from_torch);

}  // namespace logitkit::python
