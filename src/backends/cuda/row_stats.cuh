// RowStats on a GPU: each lane keeps its own in registers, and a team joins them.
#pragma once

#include <cmath>

#include "backends/cuda/team.cuh"
#include "rules/row_stats.h"

namespace logitkit::cuda {

// 2^x in one instruction, within 2 ulp, and 0 below the normal numbers.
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

// 1 / x in one instruction, within 1 ulp.
__device__ inline float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return 1 / x;
#endif
}

// LogitMap's cap, applied to a pack of logits of type T at a time.
template <class T, class Real = RealOf<T>>
struct PackCap {
  // tanh(u) = 2 / (1 + exp(-2u)) - 1 takes a third of std::tanh's instructions, which
  // half-precision logits need to keep up with memory. Its error is absolute, up to 3e-7, and the
  // slope multiplies it. So it serves slopes up to this one, which covers the caps of 15 to 50 that
  // models use.
  static constexpr Real kSteepestForShortTanh = 64;

  const LogitMap<Real>& map;

  // Turns logits into keys, and gives the cap's derivative at each.
  template <int kCount>
  __device__ void apply(Real (&values)[kCount], Real (&derivatives)[kCount]) const {
    if constexpr (sizeof(T) == 2) {
      if (map.slope <= kSteepestForShortTanh) {
#pragma unroll
        for (int j = 0; j < kCount; ++j) {
          const float power = fast_exp2(std::abs(values[j]) * (map.cap_rate * -2.88539008F));
          const float share = fast_reciprocal(1 + power);
          const bool bypasses = std::isinf(values[j]);
          derivatives[j] = bypasses ? 1 : (4 * power) * (share * share);
          values[j] = bypasses ? values[j] : std::copysign(2 * share - 1, values[j]);
        }
        return;
      }
    }
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      derivatives[j] = map.cap_derivative(values[j]);
      values[j] = map.capped_logit(values[j]);
    }
  }
};

// The statistics of the keys that one lane has seen.
template <class Real>
class LaneStats {
 public:
  __device__ explicit LaneStats(const LogitMap<Real>& map)
      : rate_(map.slope_log2), gap_scale_(map.gap_scale) {}

  template <int kCount>
  __device__ void add(const Real (&keys)[kCount]) {
    Real max = max_;
#pragma unroll
    for (const Real key : keys) max = std::fmax(max, key);  // Skips NaN, which the sum then shows.
    if (max > max_) raise_to(max);
    const Real reference = shift_of(max_);
    Real own_sum = 0;  // Apart, because the running sum would round each tiny term away.
#pragma unroll
    for (const Real key : keys) {
      const Real below_max = key - reference;
      const Real power = fast_exp2(below_max * rate_);
      // Keys equal to the maximum are counted apart, so that they do not round small terms away.
      if (below_max == 0) {
        ties_ += 1;
      } else {
        own_sum += power;
      }
    }
    sum_ += own_sum;
  }

  // A spread target's mass on a key that `add` has seen.
  __device__ void add_spread(Real mass, Real key) {
    mass_ += mass;
    gap_ += weighted(mass, scaled_gap(shift_of(max_), key, gap_scale_));
  }

  // The same for one positive mass on each of several keys.
  template <int kCount>
  __device__ void add_spread(Real mass, const Real (&keys)[kCount]) {
    const Real reference = shift_of(max_);
    Real gap = 0;
#pragma unroll
    for (const Real key : keys) gap += mass * scaled_gap(reference, key, gap_scale_);
    mass_ += kCount * mass;
    gap_ += gap;
  }

  // Every lane gets the team's statistics.
  __device__ RowStats<Real> join(const Team& team, bool has_spread) {
    const Real max = team.reduce(max_, [](Real a, Real b) { return std::fmax(a, b); });
    if (max > max_) raise_to(max);
    const Real sum_exp_others = team.sum(sum_) + std::fmax(team.sum(ties_) - 1, Real{0});
    if (!has_spread) return {max, sum_exp_others, 0, 0};
    return {max, sum_exp_others, team.sum(mass_), team.sum(gap_)};
  }

 private:
  __device__ void raise_to(Real max) {
    const Real drop = max - max_;
    sum_ = (sum_ + ties_) * fast_exp2(-drop * rate_);
    ties_ = 0;
    gap_ += weighted(mass_, scaled_gap(max, max_, gap_scale_));
    max_ = max;
  }

  Real rate_;
  Real gap_scale_;
  Real max_ = -infinity<Real>();
  Real sum_ = 0;
  Real ties_ = 0;
  Real mass_ = 0;
  Real gap_ = 0;
};

// Merges the statistics of a row's parts, `stride` apart. Every lane of the warp gets the result.
template <class Real>
__device__ RowStats<Real> merge_parts(const Team& warp, const RowStats<Real>* parts, int64_t count,
                                      int64_t stride, Real slope) {
  // The maximum comes first so that each part is rescaled once, however many there are.
  Real max = -infinity<Real>();
  for (int64_t i = warp.lane; i < count; i += kWarp) max = std::fmax(max, parts[i * stride].max);
  max = warp.reduce(max, [](Real a, Real b) { return std::fmax(a, b); });
  double sum_exp_others = 0;
  double mass = 0;
  double gap = 0;
  int ties = 0;
  for (int64_t i = warp.lane; i < count; i += kWarp) {
    const RowStats<Real> part = parts[i * stride];
    const RowStats<Real> seen = part.max == max ? part : rescaled(max, part, slope);
    ties += part.max == max ? 1 : 0;
    sum_exp_others += seen.sum_exp_others;
    mass += seen.mass;
    gap += seen.gap;
  }
  return {max, static_cast<Real>(warp.sum(sum_exp_others) + (warp.sum(ties) - 1)),
          static_cast<Real>(warp.sum(mass)), static_cast<Real>(warp.sum(gap))};
}

}  // namespace logitkit::cuda
