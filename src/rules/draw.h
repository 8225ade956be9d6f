// The arithmetic of a draw, as docs/decoding.md specifies it. Released tokens depend on every
// constant and on the order of every operation here, so none of it may change.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/portable.h"
#include "rules/number.h"

namespace logitkit {

// Operations that are never contracted into an FMA. nvcc would contract plain operators; host code
// is built with -ffp-contract=off.
namespace unfused {
#ifdef __CUDA_ARCH__
LK_HOST_DEVICE float add(float a, float b) { return __fadd_rn(a, b); }
LK_HOST_DEVICE float multiply(float a, float b) { return __fmul_rn(a, b); }
LK_HOST_DEVICE float divide(float a, float b) { return __fdiv_rn(a, b); }
#else
LK_HOST_DEVICE float add(float a, float b) { return a + b; }
LK_HOST_DEVICE float multiply(float a, float b) { return a * b; }
LK_HOST_DEVICE float divide(float a, float b) { return a / b; }
#endif
}  // namespace unfused

// A token's weight is round(2^kWeightBits * exp((logit - max) / temperature)). The vocabulary is
// limited so that the sum of all weights fits in 64 bits.
inline constexpr int kWeightBits = 40;
inline constexpr int64_t kLargestVocabulary = (int64_t{1} << (64 - kWeightBits)) - 1;

// Exponents are clamped to this one, whose weight of 1/4 rounds to 0.
inline constexpr float kLowestExponent = -(kWeightBits + 2);
// Adding this to an exponent x leaves round(x) + kWeightBits in the low bits of the sum's mantissa.
inline constexpr float kExponentRounder = 0x1.8p23F + kWeightBits;

// The polynomial for 2^f with |f| <= 1/2, from its highest term down.
inline constexpr int kFractionTerms = 6;
LK_HOST_DEVICE constexpr float fraction_term(int i) {
  constexpr float kTerms[kFractionTerms] = {0x1.5bba14p-10F, 0x1.3cea88p-7F, 0x1.c6b752p-5F,
                                            0x1.ebf9bcp-3F,  0x1.62e42ap-1F, 1};
  return kTerms[i];
}

// top_p and min_p are lowered by a few ulps, so that a token that meets them in exact arithmetic
// also meets them after rounding.
inline constexpr double kShareSlack = 1 - 0x1p-21;

// Turns logits into integer weights, whose sums do not depend on their order.
struct Weigher {
  float max;
  float rate;
  float lightest;  // min_p: a token whose unrounded weight is below it weighs 0.

  // `temperature` is above 0.
  static LK_HOST_DEVICE Weigher of(float max, float temperature) {
    const double rate = 1.4426950408889634 / static_cast<double>(temperature);
    return {max, static_cast<float>(rate < FLT_MIN ? FLT_MIN : (rate > FLT_MAX ? FLT_MAX : rate)),
            0};
  }

  LK_HOST_DEVICE Weigher with_min_p(float min_p) const {
    return {max, rate, static_cast<float>(min_p * kShareSlack * 0x1p40)};
  }

  LK_HOST_DEVICE float unrounded(float logit) const {
    const float scaled = unfused::multiply(unfused::add(logit, -max), rate);
    const float power = scaled > kLowestExponent ? scaled : kLowestExponent;
    const float rounded = unfused::add(power, kExponentRounder);
    const float f = unfused::add(power, unfused::add(kExponentRounder, -rounded));
    float mantissa = fraction_term(0);
    for (int i = 1; i < kFractionTerms; ++i) {
      mantissa = unfused::add(unfused::multiply(mantissa, f), fraction_term(i));
    }
    return bits_as<float>(bits_as<uint32_t>(mantissa) + (bits_as<uint32_t>(rounded) << 23));
  }

  LK_HOST_DEVICE uint64_t operator()(float logit) const {
    const float weight = unrounded(logit);
#ifdef __CUDA_ARCH__
    return weight >= lightest ? __float2ull_rn(weight) : 0;
#else
    return weight >= lightest ? static_cast<uint64_t>(std::llrint(weight)) : 0;
#endif
  }
};

// What top_k and top_p keep: the logits above `logit`, and those equal to it up to index `last`.
struct Cut {
  float logit;
  int64_t last;

  static LK_HOST_DEVICE Cut none() { return {-infinity<float>(), -1}; }

  LK_HOST_DEVICE bool keeps(float value, int64_t index) const {
    return value > logit || (value == logit && index <= last);
  }
};

// The weight that the tokens kept by top_p must reach.
LK_HOST_DEVICE uint64_t nucleus_weight(float top_p, uint64_t total) {
  const double share = std::ceil(top_p * kShareSlack * static_cast<double>(total));
  return share < 1 ? 1 : static_cast<uint64_t>(share);
}

// In [0, total). The token is the first whose running sum of weights exceeds it.
LK_HOST_DEVICE uint64_t drawn_weight(uint64_t random, uint64_t total) {
#ifdef __CUDA_ARCH__
  return __umul64hi(random, total);
#else
  return static_cast<uint64_t>(static_cast<__uint128_t>(random) * total >> 64);
#endif
}

// A token's probability, as sampling_probs gives it.
LK_HOST_DEVICE float probability_of(uint64_t weight, uint64_t total) {
  return unfused::divide(static_cast<float>(weight), static_cast<float>(total));
}

// A token's weight in the draw that replaces a rejected draft token. `p` is its probability under
// the target, and `q` under the draft. The weights of a row sum to about 2^kWeightBits at most.
LK_HOST_DEVICE uint64_t residual_weight(float p, float q) {
  const float excess = unfused::add(p, -q);
  return excess > 0 ? static_cast<uint64_t>(std::rint(excess * 0x1p40F)) : 0;
}

// A bias or a penalty never makes a logit +inf or NaN, and leaves -inf as it is.
LK_HOST_DEVICE float below_infinity(float logit) { return logit < FLT_MAX ? logit : FLT_MAX; }

LK_HOST_DEVICE float biased(float logit, float bias) {
  return below_infinity(unfused::add(logit, bias));
}

struct Penalties {
  float repetition;
  float presence;
  float frequency;

  LK_HOST_DEVICE bool are_neutral() const {
    return repetition == 1 && presence == 0 && frequency == 0;
  }

  // For a token that is in the prompt or the output.
  LK_HOST_DEVICE float apply(float logit, uint32_t times_in_output) const {
    logit = below_infinity(logit > 0 ? unfused::divide(logit, repetition)
                                     : unfused::multiply(logit, repetition));
    if (times_in_output == 0 || logit == -infinity<float>()) return logit;
    const float by_frequency = unfused::multiply(frequency, static_cast<float>(times_in_output));
    return below_infinity(unfused::add(unfused::add(logit, -by_frequency), -presence));
  }
};

}  // namespace logitkit
