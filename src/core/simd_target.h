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

// Whether the processor has AVX-512's bfloat16 instructions, which no target requires. It is a
// variable so that a kernel's loop can test it, and is false until the library has been
// initialised.
extern const bool kHasAvx512Bf16;

}  // namespace logitkit
