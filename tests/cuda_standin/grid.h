// Runs a kernel's grid on the CPU, in the least convenient order that CUDA allows.
#pragma once

#include <functional>
#include <string>

#include "standin/device.h"

namespace standin {

struct Geometry {
  dim3 blocks;
  dim3 threads;
  unsigned cluster_blocks;
  size_t shared_bytes;
};

// Returns an error message, which is empty on success. Only one grid may run at a time.
std::string run_grid(const Geometry& geometry, const std::function<void()>& thread);

}  // namespace standin
