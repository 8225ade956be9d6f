// What the loss and the gradient of one position are computed from, and the mean's denominator.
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

// A call's settings, as the formulas of formulas.h read them.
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
};

}  // namespace logitkit
