// Each Python thread has one context for each device that it has used.
#pragma once

#include "logitkit/context.h"

namespace logitkit::python {

// The calling thread's, set to its current stream, threads and mode of checking.
Context& prepare_context(Device device, bool from_torch);

}  // namespace logitkit::python
