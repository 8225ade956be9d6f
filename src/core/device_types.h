// What messages call each DeviceType, whether or not this build has its back end.
#pragma once

#include <iterator>

#include "logitkit/tensor.h"

namespace logitkit {

struct DeviceTypeNames {
  const char* name;          // As a device is written: the "cuda" of cuda:1.
  const char* title;         // As it stands in a sentence.
  const char* how_to_build;  // The advice if the build lacks the back end.
};

// In the order of DeviceType.
inline constexpr DeviceTypeNames kDeviceTypes[] = {
    {"cpu", "the CPU", ""},
    {"cuda", "CUDA", "Build it with nvcc and -DLOGITKIT_CUDA=ON."},
    {"metal", "Metal", ""},
};

inline constexpr auto kLastDeviceType = static_cast<DeviceType>(std::size(kDeviceTypes) - 1);

}  // namespace logitkit
