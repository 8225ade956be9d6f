// The instruction sets that CPU kernels are compiled for.
#pragma once

#include <cstdint>
#include <vector>

namespace logitkit {

// kBaseline is whatever the compiler's flags allow: NEON on Arm, and plain x86-64 by default.
enum class SimdTarget : uint8_t { kAvx512, kAvx2, kSse4, kBaseline };

const char* simd_target_name(SimdTarget target);

// The targets that this processor supports, best first.
std::vector<SimdTarget> supported_simd_targets();

}  // namespace logitkit
