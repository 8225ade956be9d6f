// The formulas that every back end shares. Metal compiles this file too, so it is C++14 with free
// functions, calls no library, and names the address space of each reference.
//
// `rules` has the fields of CrossEntropyRules, and `at` those of PositionFacts. No formula has a
// branch, so that a loop over positions vectorises.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace logitkit {

// weight * value, except that a zero weight gives 0 even if the value is infinite or NaN.
template <class Real>
LK_HOST_DEVICE Real weighted(Real weight, Real value) {
  const Real product = weight * value;
  return weight == 0 ? Real{0} : product;
}

// (max - capped_logit) * gap_scale, computed so that it is finite if both are.
template <class Real>
LK_HOST_DEVICE Real scaled_gap(Real max, Real capped_logit, Real gap_scale) {
  return max * gap_scale - capped_logit * gap_scale;
}

// 1 - tanh(u)^2 from e = exp(-2 |u|), a form that stays accurate where tanh rounds to 1.
template <class Real>
LK_HOST_DEVICE Real tanh_derivative(Real e) {
  return 4 * e / ((1 + e) * (1 + e));
}

// Rounds the bits of a float32 that is not NaN, with ties to even.
LK_HOST_DEVICE uint16_t nearest_bfloat16(uint32_t bits) {
  return static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// The spread part of one class's mass. `probability` is the soft target's, or 0 for a class target.
template <class Rules, class Real>
LK_HOST_DEVICE Real spread_mass_of(LK_SETTINGS Rules& rules, Real weight, Real probability) {
  return weight * (rules.kept * probability + rules.uniform);
}

template <class Real, class Rules, class Facts>
LK_HOST_DEVICE Real position_loss(LK_SETTINGS Rules& rules, LK_LOCAL Facts& at) {
  const Real hard = rules.kept * at.target_weight;
  const Real target_gap =
      scaled_gap<Real>(at.stats.max, at.target_capped_logit, rules.map.gap_scale);
  const Real gap = weighted(hard, target_gap) + at.stats.gap;
  const Real lse = rules.map.slope * at.stats.max + at.log_sum;
  // z_loss is multiplied in first, because lse * lse alone can overflow.
  const Real z_term = weighted(weighted<Real>(rules.z_loss, lse), lse);
  return rules.map.gap_slope * gap + (hard + at.stats.mass) * at.log_sum + z_term;
}

// The gradient is `at_target` at a class target. At any other class c it is
//   exp_factor * exp(logit[c] - max logit) - upstream * spread_mass_of(c).
// Under a softcap each is then multiplied by LogitMap::cap_derivative.
template <class Real>
struct PositionGradient {
  Real exp_factor;
  Real at_target;
};

// `upstream` includes gradient_scale. `target_exp` is exp(target logit - max logit).
template <class Rules, class Facts, class Real>
LK_HOST_DEVICE PositionGradient<Real> position_gradient(LK_SETTINGS Rules& rules,
                                                        LK_LOCAL Facts& at, Real target_exp,
                                                        Real upstream) {
  const Real hard = rules.kept * at.target_weight;
  const Real lse = rules.map.slope * at.stats.max + at.log_sum;
  // d loss / d logsumexp, without the hard part.
  const Real lse_factor = at.stats.mass + weighted<Real>(2 * rules.z_loss, lse);
  const Real inverse_sum = 1 / (1 + at.stats.sum_exp_others);
  // 1 - p[target] is computed from the other classes, which keeps its digits when p is near 1.
  const Real others = at.stats.sum_exp_others + (1 - target_exp);
  const Real weight = at.target_weight;
  const Real at_target = (lse_factor * target_exp - hard * others) * inverse_sum -
                         spread_mass_of(rules, weight, Real{0});
  return {upstream * (hard + lse_factor) * inverse_sum, upstream * at_target};
}

// The gradient with respect to one probability of a soft target.
template <class Real, class Rules>
LK_HOST_DEVICE Real soft_target_gradient(LK_SETTINGS Rules& rules, Real max, Real log_sum,
                                         Real capped_logit, Real weight, Real upstream) {
  const Real factor = upstream * rules.target_grad_factor * weight;
  const Real gap = scaled_gap<Real>(max, capped_logit, rules.map.gap_scale);
  return rules.map.gap_slope * weighted(factor, gap) + factor * log_sum;
}

// The first two arguments are a whole row's EntropyStats, where `sum_exp_others` is NaN if the row
// has no probabilities. `log_sum` is log1p(sum_exp_others).
template <class Real>
LK_HOST_DEVICE Real entropy_of(Real sum_exp_others, Real moment, Real slope, Real log_sum) {
  return log_sum + slope * moment / (1 + sum_exp_others);
}

// The gradient is `at_target` at the id. At any other class, with below = max - x, it is
// exp(-slope * below) * (offset + linear * below). Under a softcap each is then multiplied by
// LogitMap::cap_derivative.
template <class Real>
struct EntropyGradient {
  Real offset;
  Real linear;
  Real at_target;
};

// The upstream gradients include logit_scale. `below` is max - the id's capped logit, and
// `target_exp` is exp(-slope * below).
template <class Real>
LK_HOST_DEVICE EntropyGradient<Real> entropy_gradient(Real sum_exp_others, Real moment, Real slope,
                                                      Real below, Real target_exp,
                                                      Real logprob_upstream,
                                                      Real entropy_upstream) {
  const Real inverse_sum = 1 / (1 + sum_exp_others);
  const Real of_logprob = inverse_sum * logprob_upstream;
  const Real linear = inverse_sum * slope * entropy_upstream;
  const Real mean_below = moment * inverse_sum;
  // 1 - p[id] is computed from the other classes, which keeps its digits when p is near 1.
  const Real at_target = of_logprob * (sum_exp_others + (1 - target_exp)) +
                         linear * weighted(target_exp, below - mean_below);
  return {-of_logprob - linear * mean_below, linear, at_target};
}

}  // namespace logitkit
