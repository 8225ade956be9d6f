// The part of CUDA that logitkit uses, for a host compiler. With this folder on the include path,
// the sources in src/backends/cuda compile unchanged and run on the CPU, under the sanitizers.
#pragma once

#include "standin/device.h"
#include "standin/runtime.h"
