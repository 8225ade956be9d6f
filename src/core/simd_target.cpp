#include "core/simd_target.h"

namespace logitkit {

const char* simd_target_name(SimdTarget target) {
#ifdef __aarch64__
  constexpr const char* kNames[] = {"avx512", "avx2", "sse4", "neon"};
#else
  constexpr const char* kNames[] = {"avx512", "avx2", "sse4", "baseline"};
#endif
  return kNames[static_cast<int>(target)];
}

// This uses the compiler's CPU detection and not Highway's, so that Highway stays header-only.
std::vector<SimdTarget> supported_simd_targets() {
  std::vector<SimdTarget> targets;
#ifdef __x86_64__
  __builtin_cpu_init();
  const bool sse4 = __builtin_cpu_supports("sse4.2");
  // Every processor with these also has F16C, which older compilers cannot ask about.
  const bool avx2 = sse4 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512cd");
  if (avx512) targets.push_back(SimdTarget::kAvx512);
  if (avx2) targets.push_back(SimdTarget::kAvx2);
  if (sse4) targets.push_back(SimdTarget::kSse4);
#endif
  targets.push_back(SimdTarget::kBaseline);
#ifdef LOGITKIT_NATIVE
  targets.resize(1);
#endif
  return targets;
}

}  // namespace logitkit
