// torch's CPU threads. They spin for a while after each of its operators, so threads of our own
// would fight them for the processors.
#pragma once

#include "logitkit/context.h"

namespace logitkit::python {

// 0 if torch does not export its threads. Call both with Python's lock, once torch is loaded.
int torch_thread_count();

// Empty where they cannot be used: also in a forked child, where OpenMP would hang.
ParallelFor torch_parallel_for();

}  // namespace logitkit::python
