// The loss and the gradient of one position, from its row's statistics.
//
// The target gives class c the mass a[c], and loss = sum(a[c] * (logsumexp - logit[c])). The mass
// has two parts. The hard part lies on a class target alone. The spread part comes from smoothing
// and from soft targets, and is summed along the row into RowStats::mass and RowStats::gap.
#pragma once

#include <cmath>
#include <cstdint>

#include "problems/cross_entropy.h"
#include "rules/ids.h"
#include "rules/number.h"
#include "rules/row_stats.h"

namespace logitkit {

// What the sum of the losses is divided by. `counted_weight` is the sum of the class weights of the
// targets that are not ignored.
LK_HOST_DEVICE double denominator(const CrossEntropyProblem& problem, double counted_weight) {
  if (problem.has_normalizer) return load_number(problem.normalizer);
  if (problem.reduction != Reduction::kMean) return 1;
  return problem.is_soft() ? static_cast<double>(problem.positions.count) : counted_weight;
}

// A mean over nothing is NaN.
LK_HOST_DEVICE double reduced_loss(const CrossEntropyProblem& problem, double sum,
                                   double counted_weight) {
  const double divisor = denominator(problem, counted_weight);
  return divisor == 0 ? not_a_number<double>() : sum / divisor;
}

// The factor on every upstream gradient: logit_scale / denominator. A mean over nothing has the
// gradient 0.
LK_HOST_DEVICE double gradient_scale(const CrossEntropyProblem& problem, double counted_weight) {
  const double divisor = denominator(problem, counted_weight);
  return divisor == 0 ? 0 : problem.logit_scale / divisor;
}

// Sums over positions. Kernels add them in a fixed order.
struct LossTotals {
  double loss;
  double weight;
  int64_t bad_ids;

  LK_HOST_DEVICE LossTotals operator+(const LossTotals& other) const {
    return {loss + other.loss, weight + other.weight, bad_ids + other.bad_ids};
  }
};

// All that is known of a position once its row has been read.
template <class Real>
struct PositionFacts {
  RowStats<Real> stats;      // With sum_exp_others replaced by others_or_nan().
  Real log_sum;              // log1p(sum_exp_others).
  Real target_capped_logit;  // For a soft target, `max`.
  Real target_weight;        // For a soft target, 0.
};

// The gradient is `at_target` at a class target. At any other class c it is
//   exp_factor * exp(logit[c] - max logit) - upstream * spread_mass(c).
// Under a softcap each is then multiplied by LogitMap::cap_derivative.
template <class Real>
struct PositionGradient {
  Real exp_factor;
  Real at_target;
};

// The formulas have no branches, so that a loop over positions vectorises.
template <class Real>
struct CrossEntropyRules {
  LogitMap<Real> map;
  Real kept;     // 1 - smoothing, or -1 for a negated loss.
  Real uniform;  // smoothing / vocab_size.
  Real z_loss;
  Real target_grad_factor;

  static CrossEntropyRules of(const CrossEntropyProblem& problem) {
    const double kept = problem.negated ? -1 : 1 - problem.smoothing;
    return {LogitMap<Real>::of(problem.logit_scale, problem.softcap), static_cast<Real>(kept),
            static_cast<Real>(problem.smoothing / static_cast<double>(problem.vocab_size())),
            static_cast<Real>(problem.z_loss), static_cast<Real>(kept / problem.logit_scale)};
  }

  // The spread part of one class's mass. `probability` is the soft target's, or 0 for a class
  // target.
  LK_HOST_DEVICE Real spread_mass(Real weight, Real probability) const {
    return weight * (kept * probability + uniform);
  }

  LK_HOST_DEVICE Real logsumexp(const PositionFacts<Real>& at) const {
    return map.slope * at.stats.max + at.log_sum;
  }

  LK_HOST_DEVICE Real loss(const PositionFacts<Real>& at) const {
    const Real hard = kept * at.target_weight;
    const Real gap =
        weighted(hard, scaled_gap(at.stats.max, at.target_capped_logit, map.gap_scale)) +
        at.stats.gap;
    const Real lse = logsumexp(at);
    // z_loss is multiplied in first, because lse * lse alone can overflow.
    const Real z_term = weighted(weighted(z_loss, lse), lse);
    return map.gap_slope * gap + (hard + at.stats.mass) * at.log_sum + z_term;
  }

  // `upstream` includes gradient_scale. `target_exp` is exp(target logit - max logit).
  LK_HOST_DEVICE PositionGradient<Real> gradient(const PositionFacts<Real>& at, Real target_exp,
                                                 Real upstream) const {
    const Real hard = kept * at.target_weight;
    // d loss / d logsumexp, without the hard part.
    const Real lse_factor = at.stats.mass + weighted(2 * z_loss, logsumexp(at));
    const Real inverse_sum = 1 / (1 + at.stats.sum_exp_others);
    // 1 - p[target] is computed from the other classes, which keeps its digits when p is near 1.
    const Real others = at.stats.sum_exp_others + (1 - target_exp);
    const Real at_target =
        (lse_factor * target_exp - hard * others) * inverse_sum - spread_mass(at.target_weight, 0);
    return {upstream * (hard + lse_factor) * inverse_sum, upstream * at_target};
  }

  // The gradient with respect to one probability of a soft target.
  LK_HOST_DEVICE Real target_gradient(Real max, Real log_sum, Real capped_logit, Real weight,
                                      Real upstream) const {
    const Real factor = upstream * target_grad_factor * weight;
    return map.gap_slope * weighted(factor, scaled_gap(max, capped_logit, map.gap_scale)) +
           factor * log_sum;
  }
};

}  // namespace logitkit
