#include "core/simd_target.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace logitkit {
namespace {

struct Features {
  bool sse4 = false;
  bool avx2 = false;
  bool avx512 = false;
  bool avx512_bf16 = false;
};

// This asks the processor itself. Highway's detection needs its library, and __builtin_cpu_supports
// needs the compiler's, without which it reports no feature at all, as it does under zig.
Features detect_features() {
  Features found;
#ifdef __x86_64__
  struct Registers {
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  };
  const auto cpuid = [](unsigned leaf, unsigned subleaf) {
    Registers r;  // They stay 0 if the processor lacks the leaf.
    __get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
    return r;
  };
  const auto has_all = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
  const unsigned basic = cpuid(1, 0).ecx;
  const unsigned extended = cpuid(7, 0).ebx;
  // XCR0 tells which registers the operating system saves when it switches threads.
  constexpr unsigned kXmmAndYmm = 0x06;
  constexpr unsigned kMasksAndZmm = 0xE0;
  unsigned saved = 0;
  if (has_all(basic, bit_OSXSAVE)) asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");

  found.sse4 = has_all(basic, bit_SSE4_2);
  found.avx2 = found.sse4 && has_all(saved, kXmmAndYmm) && has_all(basic, bit_FMA | bit_F16C) &&
               has_all(extended, bit_AVX2 | bit_BMI2);
  found.avx512 = found.avx2 && has_all(saved, kMasksAndZmm) &&
                 has_all(extended, bit_AVX512VL | bit_AVX512DQ | bit_AVX512BW | bit_AVX512CD);
  found.avx512_bf16 = found.avx512 && has_all(cpuid(7, 1).eax, bit_AVX512BF16);
#endif
  return found;
}

// In a virtual machine each cpuid takes microseconds, so it is asked once.
const Features& features() {
  static const Features found = detect_features();
  return found;
}

}  // namespace

const bool kHasAvx512Bf16 = features().avx512_bf16;

const char* simd_target_name(SimdTarget target) {
#ifdef __aarch64__
  constexpr const char* kNames[] = {"avx512", "avx2", "sse4", "neon"};
#else
  constexpr const char* kNames[] = {"avx512", "avx2", "sse4", "baseline"};
#endif
  return kNames[static_cast<int>(target)];
}

std::vector<SimdTarget> supported_simd_targets() {
  std::vector<SimdTarget> targets;
  if (features().avx512) targets.push_back(SimdTarget::kAvx512);
  if (features().avx2) targets.push_back(SimdTarget::kAvx2);
  if (features().sse4) targets.push_back(SimdTarget::kSse4);
  targets.push_back(SimdTarget::kBaseline);
#ifdef LOGITKIT_NATIVE
  targets.resize(1);
#endif
  return targets;
}

}  // namespace logitkit
