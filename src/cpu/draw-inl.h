// math/draw.h on vectors, bit for bit, and the passes of a draw over one row.
#if defined(LOGITKIT_CPU_DRAW_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_DRAW_INL_H_
#undef LOGITKIT_CPU_DRAW_INL_H_
#else
#define LOGITKIT_CPU_DRAW_INL_H_
#endif

#include <algorithm>
#include <cmath>

#include "cpu/select-inl.h"
#include "math/draw.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// Weigher::unrounded. With kFilters it is 0 below min_p, and for a logit below `floor`.
template <bool kFilters>
HWY_INLINE Vec<float> unrounded_weights(Vec<float> logits, const Weigher& weigher, float floor) {
  const auto scaled = (logits - splat(weigher.max)) * splat(weigher.rate);
  const auto power = hn::Max(scaled, splat(kLowestPower));
  const auto rounded = power + splat(kPowerRounder);
  const auto f = power + (splat(kPowerRounder) - rounded);
  auto mantissa = splat(fraction_term(0));
#pragma GCC unroll 8
  for (int i = 1; i < kFractionTerms; ++i) mantissa = mantissa * f + splat(fraction_term(i));
  const auto weights = lanes_as<float>(lanes_as<uint32_t>(mantissa) +
                                       hn::ShiftLeft<23>(lanes_as<uint32_t>(rounded)));
  if constexpr (!kFilters) return weights;
  return hn::IfThenElseZero(
      hn::And(hn::Ge(logits, splat(floor)), hn::Ge(weights, splat(weigher.lightest))), weights);
}

// Sums the weights of up to kMostAtOnce logits. A weight is rounded in two halves of 20 bits, each
// by adding a number so large that the half ends up in the low bits of the sum.
inline constexpr int64_t kMostAtOnce = 1024;

template <bool kFilters>
HWY_NOINLINE uint64_t block_weight(const float* logits, int64_t count, const Weigher weigher,
                                   float floor) {
  constexpr int64_t kN = kLanes<float>;
  constexpr float kHighRounder = 0x1.8p43F;
  constexpr float kLowRounder = 0x1.8p23F;
  auto highs = splat(0U);
  auto lows = splat(0U);
  const auto add = [&](Vec<float> x) HWY_ATTR {
    const auto weights = unrounded_weights<kFilters>(x, weigher, floor);
    const auto high = weights + splat(kHighRounder);
    const auto low = (weights - (high - splat(kHighRounder))) + splat(kLowRounder);
    highs = highs + lanes_as<uint32_t>(high);
    lows = lows + lanes_as<uint32_t>(low);
  };
  int64_t i = 0;
#pragma GCC unroll 2
  for (; i + kN <= count; i += kN) add(load(logits + i));
  if (i < count) {
    float padded[kN];
    std::fill_n(padded, kN, -infinity<float>());
    std::copy(logits + i, logits + count, padded);
    add(load(padded));
    i += kN;
  }
  // The rounders' own bits were summed too, modulo 2^32.
  const auto half = [&](Vec<uint32_t> sums, float rounder) HWY_ATTR {
    const uint32_t excess = static_cast<uint32_t>(i) * bits_as<uint32_t>(rounder);
    return int64_t{static_cast<int32_t>(sum_of_lanes(sums) - excess)};
  };
  return static_cast<uint64_t>(half(highs, kHighRounder) * (1 << 20) + half(lows, kLowRounder));
}

// Without min_p.
HWY_INLINE uint64_t total_weight(const float* logits, int64_t count, const Weigher& weigher) {
  uint64_t total = 0;
  for (int64_t i = 0; i < count; i += kMostAtOnce) {
    total += block_weight<false>(logits + i, std::min(kMostAtOnce, count - i), weigher, 0);
  }
  return total;
}

// The weights that are left after every filter.
class KeptWeights {
 public:
  HWY_INLINE KeptWeights(const Weigher& weigher, const Cut& cut)
      : weigher_(weigher),
        cut_(cut),
        past_cut_(value_of_key<float>(order_key(cut.logit) + 1)),
        filters_(cut.last >= 0 || weigher.lightest > 0),
        // The exponential errs by far less than these margins.
        lightest_power_(weigher.lightest > 1 ? std::log2(weigher.lightest) - (kWeightBits + 0.01F)
                                             : kLowestPower + 0.5F) {}

  // Writes each block's weight to `sums`, and returns their total.
  HWY_INLINE uint64_t sum_blocks(const ScannedRow<float>& row, uint64_t* sums) const {
    uint64_t total = 0;
    for (int64_t b = 0, blocks = row.blocks(); b < blocks; ++b) {
      sums[b] = 0;
      const float top = row.maxima[b];
      if (top < cut_.logit || (top - weigher_.max) * weigher_.rate < lightest_power_) continue;
      for_each_side(b * row.block, row.end_of(b), [&](int64_t at, int64_t count, float floor) HWY_ATTR {
        sums[b] += filters_ ? block_weight<true>(row.values + at, count, weigher_, floor)
                            : block_weight<false>(row.values + at, count, weigher_, floor);
      });
      total += sums[b];
    }
    return total;
  }

  // The first index at which the running sum of weights exceeds `target`.
  HWY_INLINE int64_t locate(const ScannedRow<float>& row, const uint64_t* sums,
                            uint64_t target) const {
    int64_t b = 0;
    for (; target >= sums[b]; ++b) target -= sums[b];
    int64_t i = b * row.block;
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
      Prefetcher idle{logits};
      map_elements(logits + at, out + at, length, false, idle, [=](Vec<float> x) HWY_ATTR {
        return hn::Round(unrounded_weights<true>(x, weigher, floor)) / splat(divisor);
      });
    });
  }

 private:
  // Calls `visit(begin, count, floor)` for the parts of a range up to and after the cut's last tie.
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
  float lightest_power_;
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
