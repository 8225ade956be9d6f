// The tests' two Metal devices. Both have the launcher of a library that is loaded at run time: the
// one that the environment's LOGITKIT_METAL_LAUNCHER names, or else this build's host stand-in.
#pragma once

#include "logitkit/c_api.h"
#include "logitkit/tensor.h"

namespace logitkit::test {

// The kernels do not compile on this device, so it computes through the CPU.
inline constexpr Device kMetalWithoutKernels = Device::metal(1);
inline constexpr const char* kCompilerMessage = "rows.metal:12:3: error: planted by the tests";

// Null for a device other than Metal, and if there is no such library.
const lk_metal_launcher* launcher_of(Device device);

// Whether a buffer of several GiB costs the device nothing until it is used. A real Metal buffer is
// not sparse, and the way through the CPU would copy all of it.
bool has_room_for_gigabytes(Device device);

}  // namespace logitkit::test
