// Cross-entropy as the back ends receive it, and its rules for one position.
//
// The target gives class c the mass a[c], and the loss is the sum of a[c] * (logsumexp - logit[c]).
// The mass has two parts. The hard part lies on a class target alone. The spread part comes from
// smoothing and from soft targets, and is summed along the row in RowStats.
#pragma once

#include <cstdint>

#include "core/fault.h"
#include "core/layout.h"
#include "core/portable.h"
#include "logitkit/cross_entropy.h"
#include "math/ids.h"
#include "math/number.h"
#include "math/row_stats.h"

namespace logitkit {

// A tensor that may have a class axis. `data` is null if the call has no such tensor.
template <class Void>
struct ClassTensor {
  Void* data;
  DType dtype;
  int64_t class_stride;
};

// Where logits lie in a vocabulary whose other classes are on other ranks. Targets and weights are
// those of the whole vocabulary.
struct VocabularySlice {
  int64_t start;
  int64_t vocab_size;
};

// A slice's statistics: RowStats with `rest` not yet settled, and the target's logit or else 0.
inline constexpr int64_t kSliceStats = 5;

struct CrossEntropyProblem {
  enum Operand { kLogits, kTarget, kLoss, kUpstream, kGrad, kTargetGrad, kOperands };

  Layout<kOperands> positions;
  int64_t num_classes;
  // Whether classes lie closer together in memory than positions do.
  bool classes_are_inner;

  ClassTensor<const void> logits;
  ClassTensor<const void> target;
  ClassTensor<const void> weight;
  ClassTensor<void> loss;
  ClassTensor<void> grad;
  ClassTensor<void> target_grad;
  // max, rest and mass, each for all positions, in the logits' Real type. Either may be null.
  // A slice has kSliceStats, and either only writes its own or reads those of the whole rows.
  void* stats_out;
  const void* stats_in;

  NumberSource upstream;
  NumberSource normalizer;
  bool has_normalizer;
  Reduction reduction;
  double smoothing;
  double logit_scale;
  double softcap;  // 0 for none.
  double z_loss;

  IdRule ids;
  FaultSink faults;

  VocabularySlice slice;    // All 0 if the logits hold every class.
  bool negated;             // The result is minus the loss. Not with smoothing or z_loss.
  bool logits_are_scratch;  // A bad id need not leave them as they were.

  LK_HOST_DEVICE bool is_slice() const { return slice.vocab_size > 0; }
  LK_HOST_DEVICE int64_t vocab_size() const { return is_slice() ? slice.vocab_size : num_classes; }
  LK_HOST_DEVICE bool holds_class(int64_t c) const { return c >= 0 && c < num_classes; }
  LK_HOST_DEVICE bool is_soft() const { return is_float(target.dtype); }
  LK_HOST_DEVICE bool has_spread() const { return is_soft() || smoothing > 0; }
  LK_HOST_DEVICE bool wants_grads() const {
    return grad.data != nullptr || target_grad.data != nullptr;
  }
  LK_HOST_DEVICE bool in_place() const { return grad.data != nullptr && grad.data == logits.data; }
  LK_HOST_DEVICE bool guards_logits() const { return in_place() && !logits_are_scratch; }
  LK_HOST_DEVICE bool reduces_loss() const {
    return loss.data != nullptr && reduction != Reduction::kNone;
  }

  // Whether the targets must be read before the logits: to know the mean's denominator before the
  // first gradient, or to find a bad id before the first logit is overwritten.
  LK_HOST_DEVICE bool needs_tally() const {
    const bool counts = reduction == Reduction::kMean && !has_normalizer;
    return !is_soft() && wants_grads() && (counts || guards_logits());
  }

  // `counted_weight` is the sum of the counted class targets' weights.
  LK_HOST_DEVICE double denominator(double counted_weight) const {
    if (has_normalizer) return normalizer.load();
    if (reduction != Reduction::kMean) return 1;
    return is_soft() ? static_cast<double>(positions.count) : counted_weight;
  }

  // What a mean divides by nothing is NaN, and has no gradient.
  LK_HOST_DEVICE double reduced_loss(double sum, double counted_weight) const {
    const double divisor = denominator(counted_weight);
    return divisor == 0 ? not_a_number<double>() : sum / divisor;
  }

  // Turns an upstream gradient into that of one position's loss, with respect to unscaled logits.
  LK_HOST_DEVICE double gradient_scale(double counted_weight) const {
    const double divisor = denominator(counted_weight);
    return divisor == 0 ? 0 : logit_scale / divisor;
  }
};

// Sums over positions, in a fixed order.
struct LossTotals {
  double loss;
  double weight;
  int64_t bad_ids;

  LK_HOST_DEVICE LossTotals operator+(const LossTotals& other) const {
    return {loss + other.loss, weight + other.weight, bad_ids + other.bad_ids};
  }
};

// One position, once its row has been read.
template <class Real>
struct PositionFacts {
  RowStats<Real> stats;  // With `rest` settled.
  Real log_sum;          // log1p(rest).
  Real target_key;       // For a soft target, `max`.
  Real target_weight;    // For a soft target, 0.
};

// The gradient at class c is (exp_factor * exp(logit - max logit) - upstream * spread mass), and
// `at_target` at a class target. Under a cap each is then multiplied by the cap's derivative.
template <class Real>
struct PositionGradient {
  Real exp_factor;
  Real at_target;
};

// Free of branches, so that a loop over positions vectorises.
template <class Real>
struct CrossEntropyRules {
  LogitMap<Real> map;
  Real kept;     // The share of the target that smoothing leaves in place.
  Real uniform;  // The share that it gives each class.
  Real z_loss;
  Real target_grad_factor;

  static CrossEntropyRules of(const CrossEntropyProblem& problem) {
    const double kept = problem.negated ? -1 : 1 - problem.smoothing;
    return {LogitMap<Real>::of(problem.logit_scale, problem.softcap), static_cast<Real>(kept),
            static_cast<Real>(problem.smoothing / static_cast<double>(problem.vocab_size())),
            static_cast<Real>(problem.z_loss), static_cast<Real>(kept / problem.logit_scale)};
  }

  // `probability` is the soft target's, or 0 for a class target.
  LK_HOST_DEVICE Real spread_mass(Real weight, Real probability) const {
    return weight * (kept * probability + uniform);
  }

  LK_HOST_DEVICE Real logsumexp(const PositionFacts<Real>& at) const {
    return map.slope * at.stats.max + at.log_sum;
  }

  LK_HOST_DEVICE Real loss(const PositionFacts<Real>& at) const {
    const Real hard = kept * at.target_weight;
    const Real gap =
        weighted(hard, scaled_gap(at.stats.max, at.target_key, map.gap_scale)) + at.stats.gap;
    const Real lse = logsumexp(at);
    // The coefficient goes in first, because lse * lse alone can overflow.
    const Real z_term = weighted(weighted(z_loss, lse), lse);
    return map.gap_slope * gap + (hard + at.stats.mass) * at.log_sum + z_term;
  }

  // `upstream` includes gradient_scale. `target_exp` is exp(target logit - max logit).
  LK_HOST_DEVICE PositionGradient<Real> gradient(const PositionFacts<Real>& at, Real target_exp,
                                                 Real upstream) const {
    const Real hard = kept * at.target_weight;
    const Real pull = at.stats.mass + weighted(2 * z_loss, logsumexp(at));
    const Real share = 1 / (1 + at.stats.rest);
    // Summing the other classes, in place of 1 - p, keeps a confident row's relative accuracy.
    const Real others = at.stats.rest + (1 - target_exp);
    const Real at_target =
        (pull * target_exp - hard * others) * share - spread_mass(at.target_weight, 0);
    return {upstream * (hard + pull) * share, upstream * at_target};
  }

  // The gradient with respect to a soft target's probability.
  LK_HOST_DEVICE Real target_gradient(Real max, Real log_sum, Real key, Real weight,
                                      Real upstream) const {
    const Real factor = upstream * target_grad_factor * weight;
    return map.gap_slope * weighted(factor, scaled_gap(max, key, map.gap_scale)) + factor * log_sum;
  }
};

}  // namespace logitkit
