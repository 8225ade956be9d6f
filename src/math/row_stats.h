// The statistics of a row of logits, and how those of two parts combine into those of the whole.
#pragma once

#include <cmath>

#include "core/portable.h"
#include "math/number.h"

namespace logitkit {

// A product in which a zero weight silences anything, infinities included.
template <class Real>
LK_HOST_DEVICE Real weighted(Real weight, Real value) {
  const Real product = weight * value;
  return weight == 0 ? Real{0} : product;
}

// Scaling and capping, written as logit = slope * key. Without a cap the key is the stored value,
// and with one it is tanh(cap_rate * value). Kernels subtract keys first and multiply afterwards,
// which keeps the difference of two large logits exact.
template <class Real>
struct LogitMap {
  Real slope;
  Real slope_log2;  // slope * log2(e), rounded once.
  Real cap_rate;    // 0 without a cap.

  // `softcap` is 0 for none.
  static LK_HOST_DEVICE LogitMap of(double scale, double softcap) {
    const double slope = softcap > 0 ? softcap : scale;
    return {static_cast<Real>(slope), static_cast<Real>(slope * 1.4426950408889634),
            static_cast<Real>(softcap > 0 ? scale / softcap : 0)};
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
  // For a target that is spread over the classes: its sum, and that of target * (max - key).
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

// `part` as seen from a key at least as high that lies outside it: `rest` then counts every key.
// `decay` is exp(-slope * drop).
template <class Real>
LK_HOST_DEVICE RowStats<Real> decayed(Real max, const RowStats<Real>& part, Real drop, Real decay) {
  return {max, (1 + part.rest) * decay, part.mass, part.gap + weighted(part.mass, drop)};
}

template <class Real>
LK_HOST_DEVICE RowStats<Real> seen_from(Real max, const RowStats<Real>& part, Real slope) {
  const Real drop = reference_key(max) - part.max;
  return decayed(max, part, drop, std::exp(-slope * drop));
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

  LK_HOST_DEVICE RowStats<Real> merged(Real decay) const {
    const RowStats<Real> seen = decayed(high.max, low, drop(), decay);
    return {high.max, high.rest + seen.rest, high.mass + seen.mass, high.gap + seen.gap};
  }
};

template <class Real>
LK_HOST_DEVICE RowStats<Real> merge(const RowStats<Real>& a, const RowStats<Real>& b, Real slope) {
  const auto parts = TwoParts<Real>::of(a, b);
  return parts.merged(std::exp(-slope * parts.drop()));
}

}  // namespace logitkit
