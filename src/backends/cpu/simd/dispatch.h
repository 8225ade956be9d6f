// Chooses among the copies of a kernel that Highway compiled. Include it before any Highway header.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "core/simd_target.h"

// Only the targets of SimdTarget are compiled. Lower bits are Highway's better targets.
#ifdef __x86_64__
#define HWY_DISABLED_TARGETS ((HWY_AVX3 - 1) | HWY_SSSE3)
#else
#define HWY_DISABLED_TARGETS (HWY_NEON - 1)
#endif
#if !defined(__x86_64__) || defined(LOGITKIT_NATIVE)
#define HWY_COMPILE_ONLY_STATIC 1
#endif
#define HWY_DISABLE_PCLMUL_AES
// The emulated vectors' MaxOfLanes turns -inf into the lowest finite number; single lanes do not.
#define HWY_BROKEN_EMU128 1
// Highway's assertions abort, and need its library.
#define HWY_IS_DEBUG_BUILD 0

namespace logitkit::cpu {

// `copies` are in SimdTarget's order. One is null if the compiler's flags already imply a better.
template <class Kernel>
Kernel choose_kernel(SimdTarget target, Kernel baseline,
                     std::initializer_list<std::type_identity_t<Kernel>> copies) {
  for (const Kernel* copy = copies.begin() + static_cast<int>(target); copy < copies.end();
       ++copy) {
    if (*copy != nullptr) return *copy;
  }
  return baseline;
}

}  // namespace logitkit::cpu

// The copy of `kernel` for `target`. Use it under HWY_ONCE.
#define LK_SIMD_KERNEL(target, kernel)                \
  choose_kernel(target, &HWY_STATIC_DISPATCH(kernel), \
                {HWY_CHOOSE_AVX3(kernel), HWY_CHOOSE_AVX2(kernel), HWY_CHOOSE_SSE4(kernel)})
