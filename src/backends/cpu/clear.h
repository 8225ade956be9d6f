// Fills a gradient with zeros, before a kernel scatters into it.
#pragma once

#include <cstdint>

#include "core/executor.h"
#include "core/layout.h"

namespace logitkit::cpu {

void clear(Executor& executor, void* data, int64_t element_bytes, const Layout<1>& elements);

}  // namespace logitkit::cpu
