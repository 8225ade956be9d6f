// The kernels on the host. The Python tests call this too, in the place of torch's compiled shader.
#pragma once

#include "logitkit/c_api.h"

// Runs a dispatch whose buffers are addresses. Returns null, or what was wrong.
extern "C" LOGITKIT_API const char* logitkit_standin_run(const lk_metal_dispatch* dispatch);
