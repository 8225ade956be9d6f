// The integer weights of rules/draw.h on vectors, with the same bits, and the passes of a draw.
#if defined(LOGITKIT_CPU_DRAW_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_DRAW_INL_H_
#undef LOGITKIT_CPU_DRAW_INL_H_
#else
#define LOGITKIT_CPU_DRAW_INL_H_
#endif

#include <algorithm>
#include <cmath>

#include "backends/cpu/select-inl.h"
#include "rules/draw.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// Replaces each logit by Weigher::unrounded(logit). With kFilters, a logit below `floor` or below
// min_p gets a weight that rounds to 0. The vectors go through each step together, to hide the
// latency of the polynomial's dependency chain.
template <bool kFilters, int kCount>
HWY_INLINE void to_unrounded_weights(Vec<float> (&logits)[kCount], const Weigher& weigher,
                                     float floor) {
  Vec<float> f[kCount];
  Vec<float> rounded[kCount];
  Vec<float> mantissa[kCount];
#pragma GCC unroll 4
  for (int j = 0; j < kCount; ++j) {
    f[j] = hn::Max((logits[j] - splat(weigher.max)) * splat(weigher.rate), splat(kLowestExponent));
    if constexpr (kFilters) {
      f[j] = hn::IfThenElse(hn::Ge(logits[j], splat(floor)), f[j], splat(kLowestExponent));
    }
  }
#pragma GCC unroll 4
  for (int j = 0; j < kCount; ++j) {
    rounded[j] = f[j] + splat(kExponentRounder);
    f[j] = f[j] + (splat(kExponentRounder) - rounded[j]);
    mantissa[j] = splat(fraction_term(0));
  }
#pragma GCC unroll 8
  for (int i = 1; i < kFractionTerms; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kCount; ++j) mantissa[j] = mantissa[j] * f[j] + splat(fraction_term(i));
  }
#pragma GCC unroll 4
  for (int j = 0; j < kCount; ++j) {
    logits[j] = lanes_as<float>(lanes_as<uint32_t>(mantissa[j]) +
                                hn::ShiftLeft<23>(lanes_as<uint32_t>(rounded[j])));
    if constexpr (kFilters) {
      logits[j] = hn::IfThenElseZero(hn::Ge(logits[j], splat(weigher.lightest)), logits[j]);
    }
  }
}

// Sums the weights of up to kMostAtOnce logits. A 40-bit weight is rounded to an integer in two
// halves of 20 bits. Adding 1.5 * 2^n to a float leaves such a half in its low mantissa bits.
inline constexpr int64_t kMostAtOnce = 1024;
// Padding fewer logits than this to four vectors takes longer than weighing them as scalars.
inline constexpr int64_t kMostWeighedSingly = 6;

template <bool kFilters>
HWY_NOINLINE uint64_t block_weight(const float* logits, int64_t count, const Weigher weigher,
                                   float floor) {
  constexpr int64_t kN = kLanes<float>;
  constexpr float kHighRounder = 0x1.8p43F;
  constexpr float kLowRounder = 0x1.8p23F;
  if (count <= kMostWeighedSingly) {
    uint64_t sum = 0;
    for (int64_t i = 0; i < count; ++i) {
      sum += !kFilters || logits[i] >= floor ? weigher(logits[i]) : 0;
    }
    return sum;
  }
  auto highs = splat(0U);
  auto lows = splat(0U);
  const auto add = [&](const float* from) HWY_ATTR __attribute__((always_inline)) {
    Vec<float> weights[4] = {load(from), load(from + kN), load(from + 2 * kN), load(from + 3 * kN)};
    to_unrounded_weights<kFilters>(weights, weigher, floor);
#pragma GCC unroll 4
    for (const auto weight : weights) {
      const auto high = weight + splat(kHighRounder);
      const auto low = (weight - (high - splat(kHighRounder))) + splat(kLowRounder);
      highs = highs + lanes_as<uint32_t>(high);
      lows = lows + lanes_as<uint32_t>(low);
    }
  };
  int64_t i = 0;
  for (; i + 4 * kN <= count; i += 4 * kN) add(logits + i);
  if (i < count) {
    float padded[4 * kN];
    std::fill_n(padded, 4 * kN, -infinity<float>());
    std::copy(logits + i, logits + count, padded);
    add(padded);
    i += 4 * kN;
  }
  // The bit patterns of the two constants were summed too, modulo 2^32. Each lane drops them before
  // the lanes are added, because GCC's AVX-512 reduction adds signed numbers, which must not wrap.
  const auto half = [&](Vec<uint32_t> sums, float rounder) HWY_ATTR {
    const uint32_t excess = static_cast<uint32_t>(i / kN) * bits_as<uint32_t>(rounder);
    return int64_t{static_cast<int32_t>(sum_of_lanes(sums - splat(excess)))};
  };
  return static_cast<uint64_t>(half(highs, kHighRounder) * (1 << 20) + half(lows, kLowRounder));
}

// The sum of all weights, with no filter.
HWY_INLINE uint64_t total_weight(const float* logits, int64_t count, const Weigher& weigher) {
  uint64_t total = 0;
  for (int64_t i = 0; i < count; i += kMostAtOnce) {
    total += block_weight<false>(logits + i, std::min(kMostAtOnce, count - i), weigher, 0);
  }
  return total;
}

struct ResidualSum {
  uint64_t weight;
  int64_t first_bad;  // The first index with p > 0 whose q is no probability, or -1.
};

// Sums residual_weight(p, q). The sum stays below 2^53, so double holds it exactly in any order.
HWY_INLINE ResidualSum sum_residuals(const float* p, const float* q, int64_t count) {
  const hn::Rebind<float, Tag<double>> narrow;
  const auto zero = hn::Zero(narrow);
  Vec<double> sums = splat(0.0);
  int64_t i = 0;
  for (; i + kLanes<double> <= count; i += kLanes<double>) {
    const auto target = hn::LoadU(narrow, p + i);
    const auto draft = hn::LoadU(narrow, q + i);
    const auto is_valid = hn::And(hn::Ge(draft, zero), hn::Le(draft, hn::Set(narrow, 1.0F)));
    const auto is_kept = hn::Gt(target, zero);
    if (!hn::AllFalse(narrow, hn::AndNot(is_valid, is_kept))) break;
    const auto excess = hn::IfThenElseZero(is_kept, hn::Max(target - draft, zero));
    sums = sums + hn::PromoteTo(Tag<double>(), hn::Round(excess * hn::Set(narrow, 0x1p40F)));
  }
  auto weight = static_cast<uint64_t>(sum_of_lanes(sums));
  for (; i < count; ++i) {
    if (p[i] == 0) continue;
    if (!(q[i] >= 0 && q[i] <= 1)) return {0, i};
    weight += residual_weight(p[i], q[i]);
  }
  return {weight, -1};
}

// The weights of the tokens that pass top-k, top-p and min-p.
class KeptWeights {
 public:
  HWY_INLINE KeptWeights(const Weigher& weigher, const Cut& cut)
      : weigher_(weigher),
        cut_(cut),
        past_cut_(value_of_key<float>(order_key(cut.logit) + 1)),
        filters_(cut.last >= 0 || weigher.lightest > 0),
        // A block whose maximum lies below this exponent has weight 0. The margins of 0.01 and 0.5
        // are far larger than the error of the exponential.
        lightest_exponent_(weigher.lightest > 1
                               ? std::log2(weigher.lightest) - (kWeightBits + 0.01F)
                               : kLowestExponent + 0.5F) {}

  // Writes the weight of each block of [begin, end) to `sums`.
  HWY_NOINLINE void sum_blocks(const ScannedRow<float>& row, int64_t begin, int64_t end,
                               uint64_t* sums) const {
    for (int64_t b = begin; b < end; ++b) {
      sums[b] = 0;
      const float top = row.maxima[b];
      if (top < cut_.logit || (top - weigher_.max) * weigher_.rate < lightest_exponent_) continue;
      sums[b] = weight_of(row.values, b * row.block, row.end_of(b));
    }
  }

  // The first index at which the running sum of weights exceeds `target`.
  HWY_INLINE int64_t locate(const ScannedRow<float>& row, const uint64_t* sums,
                            uint64_t target) const {
    int64_t b = 0;
    for (; target >= sums[b]; ++b) target -= sums[b];
    int64_t i = b * row.block;
    constexpr int64_t kStep = 32;  // Skips ahead on vectors before the scalar search.
    for (; i + kStep < row.end_of(b); i += kStep) {
      const uint64_t weight = weight_of(row.values, i, i + kStep);
      if (target < weight) break;
      target -= weight;
    }
    for (; i + 1 < row.end_of(b); ++i) {
      const uint64_t weight = cut_.keeps(row.values[i], i) ? weigher_(row.values[i]) : 0;
      if (target < weight) break;
      target -= weight;
    }
    return i;
  }

  HWY_INLINE void write_probabilities(const float* logits, int64_t count, uint64_t total,
                                      float* out) const {
    const Weigher weigher = weigher_;
    const auto divisor = static_cast<float>(total);
    for_each_side(0, count, [&](int64_t at, int64_t length, float floor) HWY_ATTR {
      map_elements(logits + at, out + at, length, false, [=](Vec<float> x) HWY_ATTR {
        Vec<float> weights[1] = {x};
        to_unrounded_weights<true>(weights, weigher, floor);
        return hn::Round(weights[0]) / splat(divisor);
      });
    });
  }

 private:
  // The kept weight of logits [begin, end), which are at most kMostAtOnce.
  HWY_INLINE uint64_t weight_of(const float* logits, int64_t begin, int64_t end) const {
    uint64_t sum = 0;
    for_each_side(begin, end, [&](int64_t at, int64_t count, float floor) HWY_ATTR {
      sum += filters_ ? block_weight<true>(logits + at, count, weigher_, floor)
                      : block_weight<false>(logits + at, count, weigher_, floor);
    });
    return sum;
  }

  // Splits a range at the last tie that the cut keeps, and calls `visit(begin, count, floor)` for
  // each part. A logit equal to the cut passes `floor` in the first part, but not in the second.
  template <class Visitor>
  HWY_INLINE void for_each_side(int64_t begin, int64_t end, const Visitor& visit) const {
    const int64_t split = std::clamp(cut_.last + 1, begin, end);
    if (begin < split) visit(begin, split - begin, cut_.logit);
    if (split < end) visit(split, end - split, past_cut_);
  }

  Weigher weigher_;
  Cut cut_;
  float past_cut_;
  bool filters_;
  float lightest_exponent_;
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
