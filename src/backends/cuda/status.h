// Turns the CUDA runtime's status codes into exceptions.
#pragma once

#include <cuda_runtime.h>

#include "core/text.h"
#include "logitkit/error.h"

namespace logitkit::cuda {

inline void check_status(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // So that it is not reported again.
  throw DeviceError({.op = "cuda", .argument = "device", .value = cudaGetErrorName(status)},
                    text("could not ", action, ": ", cudaGetErrorString(status), " (",
                         cudaGetErrorName(status), ")."));
}

}  // namespace logitkit::cuda
