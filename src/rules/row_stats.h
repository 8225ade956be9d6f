// The online-softmax statistics of a row of logits, and how those of two parts merge.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/portable.h"
#include "rules/formulas.h"
#include "rules/number.h"

namespace logitkit {

// max - x can overflow for finite logits although the loss, which is slope * mass * (max - x), is
// finite. So both are first multiplied by this number: half the largest power of two that exceeds
// neither the slope nor 1. A power of two adds no rounding, and a sum of such differences overflows
// only if the loss does. The slope is rounded to float first, so that kernels in float and merges
// in double agree on the result.
//
// Exponentials need no such care. A slope is at least 1e-18, so the exponential of a difference
// that overflows is 0 either way.
template <class Real>
LK_HOST_DEVICE Real gap_scale_of(Real slope) {
  constexpr uint32_t kExponentBits = 0x7F800000;
  const auto at_most_one = static_cast<float>(slope < 1 ? slope : 1);
  return bits_as<float>(bits_as<uint32_t>(at_most_one) & kExponentBits) / 2;
}

// logit_scale and softcap, written as logit = slope * capped_logit(x) for a stored value x:
//   without a cap   capped_logit(x) = x                   slope = scale
//   with one        capped_logit(x) = tanh(cap_rate * x)  slope = softcap
// Kernels subtract the maximum from capped logits and only then multiply by the slope, so that the
// difference of two large logits stays exact.
template <class Real>
struct LogitMap {
  Real slope;
  Real slope_log2;  // slope * log2(e), rounded once.
  Real cap_rate;    // scale / softcap, or 0 without a cap.
  Real gap_scale;   // gap_scale_of(slope).
  Real gap_slope;   // slope / gap_scale, which turns a scaled_gap into a difference of logits.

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
  LK_HOST_DEVICE Real capped_logit(Real value) const {
    return !has_cap() || std::isinf(value) ? value : std::tanh(cap_rate * value);
  }

  LK_HOST_DEVICE Real cap_derivative(Real value) const {
    if (!has_cap() || std::isinf(value)) return 1;
    return tanh_derivative(std::exp(-2 * std::abs(cap_rate * value)));
  }
};

// Statistics of the capped logits x of a row, or of a part of one. If all are -inf, `max` is -inf
// and `sum_exp_others` is 0. A NaN or +inf among them makes `sum_exp_others` NaN.
template <class Real>
struct RowStats {
  Real max;
  // sum(exp(slope * (x - max))) - 1: the maximum's own term is left out, so that
  // log1p(sum_exp_others) keeps the digits of a confident row's tiny loss.
  Real sum_exp_others;
  // For a target a that is spread over the classes by smoothing or as probabilities:
  Real mass;  // sum(a)
  Real gap;   // sum(a * scaled_gap(max, x))

  static LK_HOST_DEVICE RowStats empty() { return {-infinity<Real>(), 0, 0, 0}; }

  template <class To>
  LK_HOST_DEVICE RowStats<To> as() const {
    return {static_cast<To>(max), static_cast<To>(sum_exp_others), static_cast<To>(mass),
            static_cast<To>(gap)};
  }

  // For a whole row: `sum_exp_others`, or NaN if the row is all -inf and so has no probabilities.
  LK_HOST_DEVICE Real others_or_nan() const {
    return max > -infinity<Real>() ? sum_exp_others : not_a_number<Real>();
  }
};

// What kernels subtract before the exponential: the maximum, or 0 in a part that is all -inf, where
// x - max would be NaN.
template <class Real>
LK_HOST_DEVICE Real shift_of(Real max) {
  return max == -infinity<Real>() ? Real{0} : max;
}

// Rescales `part` to the maximum m of another part, with m >= part.max. The part's own maximum
// becomes one of the others: sum_exp_others = (1 + part.sum_exp_others) * exp(slope * (part.max -
// m)).
template <class Real>
LK_HOST_DEVICE RowStats<Real> rescaled(Real max, const RowStats<Real>& part, Real slope) {
  const Real decay = std::exp(-slope * (shift_of(max) - part.max));
  const Real rise = scaled_gap(shift_of(max), part.max, gap_scale_of(slope));
  return {max, (1 + part.sum_exp_others) * decay, part.mass, part.gap + weighted(part.mass, rise)};
}

template <class Real>
LK_HOST_DEVICE RowStats<Real> merge(const RowStats<Real>& a, const RowStats<Real>& b, Real slope) {
  const bool b_leads = b.max > a.max;
  const RowStats<Real> high = b_leads ? b : a;
  const RowStats<Real> low = rescaled(high.max, b_leads ? a : b, slope);
  return {high.max, high.sum_exp_others + low.sum_exp_others, high.mass + low.mass,
          high.gap + low.gap};
}

}  // namespace logitkit
