// What the machine can do at best, for the benchmarks to stand beside. These use OpenMP so that
// they run on the very threads that torch and logitkit use.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numbers>

#include "backends/cpu/simd/dispatch.h"
#include "logitkit/export.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "limits.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/blocks-inl.h"
#include "backends/cpu/simd/exp-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

constexpr int64_t kVectorBytes = 4 * kLanes<uint32_t>;

uint32_t read_part(const char* data, int64_t bytes) {
  auto seen = splat(0U);
  for (int64_t line = 0; line + kCacheLine <= bytes; line += kCacheLine) {
    prefetch(data, line + kPrefetchBytes);
    for (int64_t i = line; i < line + kCacheLine; i += kVectorBytes) {
      seen = hn::Or(seen, hn::LoadU(Tag<uint32_t>(), reinterpret_cast<const uint32_t*>(data + i)));
    }
  }
  return sum_of_lanes(seen);
}

void stream_part(char* out, const char* data, int64_t bytes) {
  const auto* from = reinterpret_cast<const float*>(data);
  write_elements(reinterpret_cast<float*>(out), bytes / 4, true, [=](int64_t i) HWY_ATTR {
    prefetch(from + i, kPrefetchBytes);
    return load(from + i);
  });
  hwy::FlushStream();
}

// The kernels' shortest exponential, summed over a block that never leaves the L1 cache.
float exponentiate_part(int64_t count) {
  constexpr int64_t kBlock = 1024;
  constexpr int64_t kN = kLanes<float>;
  alignas(kCacheLine) float block[kBlock];
  for (int64_t i = 0; i < kBlock; ++i) block[i] = -static_cast<float>(i % 17);
  const GuessedExp<float> exp(std::numbers::log2e_v<float>, 1);
  auto even = splat(0.0F);
  auto odd = even;
  for (int64_t i = 0; i < count; i += 2 * kN) {
    const ExpFactors<float> first = exp.factors(load(block + i % kBlock));
    const ExpFactors<float> second = exp.factors(load(block + i % kBlock + kN));
    even = hn::MulAdd(first.coarse, first.fine, even);
    odd = hn::MulAdd(second.coarse, second.fine, odd);
  }
  return sum_of_lanes(even + odd);
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "logitkit/context.h"

namespace logitkit::cpu {
namespace {

SimdTarget active_target() {
  static const SimdTarget active = [] {
    for (const SimdTarget target : supported_simd_targets()) {
      if (info().simd_target == simd_target_name(target)) return target;
    }
    return SimdTarget::kBaseline;
  }();
  return active;
}

// Calls `part(begin, length)` on each thread, and returns the sum so that no work can be dropped.
template <class Part>
double in_parts(int64_t total, int threads, const Part& part) {
  const int64_t share = (total / threads + 63) / 64 * 64;
  double sum = 0;
#pragma omp parallel for num_threads(threads) reduction(+ : sum)
  for (int thread = 0; thread < threads; ++thread) {
    const int64_t begin = std::min(total, thread * share);
    sum += part(begin, std::min(share, total - begin));
  }
  return sum;
}

}  // namespace

extern "C" LOGITKIT_API double read_bytes(const char* data, int64_t bytes, int threads) {
  const auto read = LK_SIMD_KERNEL(active_target(), read_part);
  return in_parts(bytes, threads, [&](int64_t at, int64_t n) { return read(data + at, n); });
}

extern "C" LOGITKIT_API void stream_bytes(char* out, const char* data, int64_t bytes, int threads) {
  const auto stream = LK_SIMD_KERNEL(active_target(), stream_part);
  in_parts(bytes, threads, [&](int64_t at, int64_t n) {
    stream(out + at, data + at, n);
    return 0;
  });
}

extern "C" LOGITKIT_API double exponentiate(int64_t count, int threads) {
  const auto run = LK_SIMD_KERNEL(active_target(), exponentiate_part);
  return in_parts(count, threads, [&](int64_t /*at*/, int64_t n) { return run(n); });
}

}  // namespace logitkit::cpu
#endif
