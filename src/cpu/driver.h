// The CPU as a device.
#pragma once

#include <memory>

#include "core/runtime.h"

namespace logitkit::cpu {

std::unique_ptr<DeviceDriver> make_driver();
Allocator default_allocator();

}  // namespace logitkit::cpu
