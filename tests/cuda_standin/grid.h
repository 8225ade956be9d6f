// Runs a kernel's grid on the CPU, in the least convenient order that CUDA allows.
#pragma once

#include <functional>
#include <string>

#include "standin/device.h"

namespace standin {

// Returns what went wrong, or nothing. One grid runs at a time.
std::string run_grid(dim3 blocks, dim3 threads, const std::function<void()>& thread);

}  // namespace standin
