// The statistics of a row of logits, and how those of two parts combine into those of the whole.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/portable.h"
#include "math/number.h"

namespace logitkit {

// A product in which a zero weight silences anything, infinities included.
template <class Real>
LK_HOST_DEVICE Real weighted(Real weight, Real value) {
  const Real product = weight * value;
  return weight == 0 ? Real{0} : product;
}

// The difference of two finite keys can overflow although the loss, which is slope * mass times
// that difference, is finite. So the differences that enter a loss are multiplied by this number:
// half the largest power of two that exceeds neither the slope nor 1. As a power of two it adds no
// rounding, and a sum of such differences overflows only if the loss does. The slope is rounded to
// float first, so that kernels in float and merges in double agree on the result.
//
// Exponentials need no such care. A slope is at least 1e-18, so the exponential of a difference
// that overflows is 0 either way.
template <class Real>
LK_HOST_DEVICE Real gap_scale_of(Real slope) {
  constexpr uint32_t kExponentBits = 0x7F800000;
  const auto at_most_one = static_cast<float>(slope < 1 ? slope : 1);
  return bits_as<float>(bits_as<uint32_t>(at_most_one) & kExponentBits) / 2;
}

// (max - key) * gap_scale, which is finite for finite keys.
template <class Real>
LK_HOST_DEVICE Real scaled_gap(Real max, Real key, Real gap_scale) {
  return max * gap_scale - key * gap_scale;
}

// Scaling and capping, written as logit = slope * key. Without a cap the key is the stored value,
// and with one it is tanh(cap_rate * value). Kernels subtract keys first and multiply afterwards,
// which keeps the difference of two large logits exact.
template <class Real>
struct LogitMap {
  Real slope;
  Real slope_log2;  // slope * log2(e), rounded once.
  Real cap_rate;    // 0 without a cap.
  Real gap_scale;   // gap_scale_of(slope).
  Real gap_slope;   // slope / gap_scale, which turns a scaled gap into a difference of logits.

  // `softcap` is 0 for none.
  static LK_HOST_DEVICE LogitMap of(double scale, double softcap) {
    const double slope = softcap > 0 ? softcap : scale;
    const double gap_scale = gap_scale_of(slope);
    return {static_cast<Real>(slope), static_cast<Real>(slope * 1.4426950408889634),
            static_cast<Real>(softcap > 0 ? scale / softcap : 0), static_cast<Real>(gap_scale),
            static_cast<Real>(slope / gap_scale)};
  }

  LK_HOST_DEVICE bool has_cap() const { return cap_rate != 0; }

  // Infinities bypass the cap, so that a masked class stays masked.
  LK_HOST_DEVICE Real key(Real value) const {
    return !has_cap() || std::isinf(value) ? value : std::tanh(cap_rate * value);
  }

  // 1 - tanh^2, in a form that stays accurate where tanh rounds to 1.
  LK_HOST_DEVICE Real cap_derivative(Real value) const {
    if (!has_cap() || std::isinf(value)) return 1;
    const Real e = std::exp(-2 * std::abs(cap_rate * value));
    return 4 * e / ((1 + e) * (1 + e));
  }
};

// Over the keys of a row or a part of one. With no key above -inf, `max` is -inf and `rest` is 0.
// A NaN or +inf key makes `rest` NaN.
template <class Real>
struct RowStats {
  Real max;
  // The sum of exp(logit - largest logit) without the largest's own 1, so that log1p keeps a tiny
  // loss exact.
  Real rest;
  // For a target that is spread over the classes: its sum, and the sum of
  // target * scaled_gap(max, key).
  Real mass;
  Real gap;

  static LK_HOST_DEVICE RowStats empty() { return {-infinity<Real>(), 0, 0, 0}; }

  template <class To>
  LK_HOST_DEVICE RowStats<To> as() const {
    return {static_cast<To>(max), static_cast<To>(rest), static_cast<To>(mass),
            static_cast<To>(gap)};
  }

  // `rest`, but NaN also for a whole row of -inf, which has no probabilities.
  LK_HOST_DEVICE Real settled_rest() const {
    return max > -infinity<Real>() ? rest : not_a_number<Real>();
  }
};

// What kernels subtract from keys. In a part that is all -inf, -inf - max would be NaN.
template <class Real>
LK_HOST_DEVICE Real reference_key(Real max) {
  return max == -infinity<Real>() ? Real{0} : max;
}

// Rescales `part` to a maximum that is at least its own and lies outside it, so that `rest` counts
// every key of the part. `decay` is exp(slope * (part.max - max)).
template <class Real>
LK_HOST_DEVICE RowStats<Real> decayed(Real max, const RowStats<Real>& part, Real decay,
                                      Real gap_scale) {
  const Real rise = scaled_gap(reference_key(max), part.max, gap_scale);
  return {max, (1 + part.rest) * decay, part.mass, part.gap + weighted(part.mass, rise)};
}

template <class Real>
LK_HOST_DEVICE RowStats<Real> seen_from(Real max, const RowStats<Real>& part, Real slope) {
  const Real drop = reference_key(max) - part.max;
  return decayed(max, part, std::exp(-slope * drop), gap_scale_of(slope));
}

// Two parts of a row. Merging them takes one exponential, which the caller may do on vectors.
template <class Real>
struct TwoParts {
  RowStats<Real> high;
  RowStats<Real> low;

  static LK_HOST_DEVICE TwoParts of(const RowStats<Real>& a, const RowStats<Real>& b) {
    const bool b_leads = b.max > a.max;
    return {b_leads ? b : a, b_leads ? a : b};
  }

  LK_HOST_DEVICE Real drop() const { return reference_key(high.max) - low.max; }

  LK_HOST_DEVICE RowStats<Real> merged(Real decay, Real gap_scale) const {
    const RowStats<Real> seen = decayed(high.max, low, decay, gap_scale);
    return {high.max, high.rest + seen.rest, high.mass + seen.mass, high.gap + seen.gap};
  }
};

template <class Real>
LK_HOST_DEVICE RowStats<Real> merge(const RowStats<Real>& a, const RowStats<Real>& b, Real slope) {
  const auto parts = TwoParts<Real>::of(a, b);
  return parts.merged(std::exp(-slope * parts.drop()), gap_scale_of(slope));
}

}  // namespace logitkit
