// The GPU's one-instruction exponential and reciprocal, and the softcap that is built from them.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

#include "rules/row_stats.h"

namespace logitkit::cuda {

template <class Real>
inline constexpr Real kLog2E = static_cast<Real>(1.4426950408889634);

// 2^x within 2 ulp. Results below the normal numbers are 0.
__device__ inline float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return x < -126 ? 0 : std::exp2(x);
#endif
}

__device__ inline double fast_exp2(double x) { return std::exp2(x); }

// 1 / x within 1 ulp.
__device__ inline float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return 1 / x;
#endif
}

__device__ inline double fast_reciprocal(double x) { return 1 / x; }

// What a kernel knows of the softcap when it is compiled.
enum class Cap : uint8_t { kNone, kNotSteep, kUnknown };

// LogitMap's softcap, for a pack of logits that are stored as T.
//
// Half types use tanh(u) = 2 / (1 + exp(-2u)) - 1, which takes a third of std::tanh's instructions
// and so keeps up with memory. Its error is absolute, up to 3e-7, and the softcap multiplies it.
// So a steep cap, well above the 15 to 50 that models use, takes std::tanh as the other types do.
template <class T, Cap kCap = Cap::kUnknown, class Real = RealOf<T>>
struct PackCap {
  const LogitMap<Real>& map;

  LK_HOST_DEVICE bool is_steep() const { return sizeof(T) == 2 && map.slope > 64; }

  // Replaces logits by capped logits.
  template <int kCount>
  __device__ void apply(Real (&x)[kCount]) const {
    Real unused[kCount];
    if (has_cap()) cap(x, unused);
  }

  // The chain rule. Caps `x`, calls `differentiate()` to replace it by the gradient with respect to
  // the capped logits, and multiplies that by the cap's derivative.
  template <int kCount, class Differentiate>
  __device__ void backward(Real (&x)[kCount], const Differentiate& differentiate) const {
    if (has_cap()) {
      Real derivatives[kCount];
      cap(x, derivatives);
      differentiate();
#pragma unroll
      for (int j = 0; j < kCount; ++j) x[j] *= derivatives[j];
    } else {
      differentiate();
    }
  }

 private:
  __device__ bool has_cap() const {
    return kCap == Cap::kUnknown ? map.has_cap() : kCap == Cap::kNotSteep;
  }

  template <int kCount>
  __device__ void cap(Real (&x)[kCount], Real (&derivatives)[kCount]) const {
    Real short_tanh[kCount];
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const Real e = fast_exp2(std::abs(x[j]) * (map.cap_rate * (-2 * kLog2E<Real>)));
      const Real sigmoid = fast_reciprocal(1 + e);
      const bool bypasses = std::isinf(x[j]);
      derivatives[j] = bypasses ? 1 : (4 * e) * (sigmoid * sigmoid);
      short_tanh[j] = bypasses ? x[j] : std::copysign(2 * sigmoid - 1, x[j]);
    }
    if (sizeof(T) == 2 && (kCap == Cap::kNotSteep || !is_steep())) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) x[j] = short_tanh[j];
    } else {
#pragma unroll
      for (Real& value : x) value = map.capped_logit(value);
    }
  }
};

}  // namespace logitkit::cuda
