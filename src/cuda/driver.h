// A CUDA GPU as a device. The runtime is first touched here, so the library loads without a driver.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/runtime.h"

namespace logitkit::cuda {

// Throws DeviceError if there is no such GPU, or if this build has no code for it.
std::unique_ptr<DeviceDriver> make_driver(int index);

// Allocates on the device that is current.
Allocator default_allocator();

// Of the GPUs that this build has code for.
std::vector<std::string> device_names();

}  // namespace logitkit::cuda
