// Log-probabilities with entropy, as the back ends receive them, and their rules for one position.
// Without entropy they are a negated cross-entropy, and run on its kernels.
#pragma once

#include <cmath>
#include <cstdint>

#include "math/cross_entropy.h"

namespace logitkit {

struct TokenLogprobsProblem {
  enum Operand { kEntropy, kEntropyUpstream, kOperands };

  // Class targets, with no weights, smoothing, z-loss or reduction. Its loss is the
  // log-probability.
  CrossEntropyProblem tokens;
  // Walks the same positions as `tokens`.
  Layout<kOperands> positions;
  ClassTensor<void> entropy;
  NumberSource entropy_upstream;
  bool has_entropy_upstream;
  // Dense, or null: whether each id is its row's argmax.
  bool* correct;
};

// Over the keys of a row or a part of one, with `max` and `rest` as in RowStats.
template <class Real>
struct EntropyStats {
  Real max;
  Real rest;
  Real moment;  // The sum of exp(logit - largest logit) * (max - key).
  int64_t argmax;

  static LK_HOST_DEVICE EntropyStats empty() { return {-infinity<Real>(), 0, 0, 0}; }

  template <class To>
  LK_HOST_DEVICE EntropyStats<To> as() const {
    return {static_cast<To>(max), static_cast<To>(rest), static_cast<To>(moment), argmax};
  }
};

template <class Real>
LK_HOST_DEVICE EntropyStats<Real> merge(const EntropyStats<Real>& a, const EntropyStats<Real>& b,
                                        Real slope) {
  const bool b_leads = b.max > a.max || (b.max == a.max && b.argmax < a.argmax);
  const EntropyStats<Real> high = b_leads ? b : a;
  const EntropyStats<Real> low = b_leads ? a : b;
  const Real drop = reference_key(high.max) - low.max;
  const Real factor = std::exp(-slope * drop);
  return {high.max, high.rest + factor * (1 + low.rest),
          high.moment + weighted(factor, low.moment + drop * (1 + low.rest)), high.argmax};
}

// The gradient at a key that lies `below` the maximum is exp(-slope * below) * (constant + linear *
// below), and `at_target` at the id. Under a cap the first is multiplied by the cap's derivative.
template <class Real>
struct EntropyGradient {
  Real constant;
  Real linear;
  Real at_target;
};

// One position, from its id to its results.
template <class Real>
class TokenPosition {
 public:
  // Reads the id and its logit, so it must precede any write to the row.
  LK_HOST_DEVICE TokenPosition(const TokenLogprobsProblem& problem, int64_t index)
      : problem_(problem), index_(index), offsets_(problem.tokens.positions.offsets(index)) {
    const CrossEntropyProblem& tokens = problem.tokens;
    id_ = load_integer(tokens.target.data, tokens.target.dtype, offsets_[Tokens::kTarget]);
    if (!is_counted()) return;
    logit_ = load_float<Real>(tokens.logits.data, tokens.logits.dtype,
                              logits_offset() + id_ * tokens.logits.class_stride);
  }

  LK_HOST_DEVICE int64_t id() const { return id_; }
  LK_HOST_DEVICE bool is_counted() const { return problem_.tokens.ids.is_counted(id_); }
  LK_HOST_DEVICE int64_t logits_offset() const { return offsets_[Tokens::kLogits]; }
  LK_HOST_DEVICE int64_t grad_offset() const { return offsets_[Tokens::kGrad]; }

  // Every result of a position that is not counted.
  LK_HOST_DEVICE Real filler() const {
    return problem_.tokens.ids.is_bad(id_) ? not_a_number<Real>() : 0;
  }

  LK_HOST_DEVICE void write_results(const EntropyStats<Real>& stats,
                                    const LogitMap<Real>& map) const {
    const CrossEntropyProblem& tokens = problem_.tokens;
    if (tokens.ids.is_bad(id_)) tokens.faults.report(index_, id_);
    Real logprob = filler();
    Real entropy = filler();
    const Real rest = settled_rest(stats);
    if (is_counted() && (tokens.loss.data != nullptr || problem_.entropy.data != nullptr)) {
      const Real log_sum = std::log1p(rest);
      logprob = -map.gap_slope * below_max(stats, map, map.gap_scale) - log_sum;
      entropy = log_sum + map.slope * stats.moment / (1 + rest);
    }
    if (tokens.loss.data != nullptr) {
      store_float(tokens.loss.data, tokens.loss.dtype, offsets_[Tokens::kLoss], logprob);
    }
    if (problem_.entropy.data != nullptr) {
      store_float(problem_.entropy.data, problem_.entropy.dtype,
                  problem_.positions.offsets(index_)[TokenLogprobsProblem::kEntropy], entropy);
    }
    if (problem_.correct != nullptr) {
      problem_.correct[index_] = is_counted() && rest == rest && stats.argmax == id_;
    }
  }

  // For a counted position.
  LK_HOST_DEVICE EntropyGradient<Real> gradient(const EntropyStats<Real>& stats,
                                                const LogitMap<Real>& map) const {
    const CrossEntropyProblem& tokens = problem_.tokens;
    const int64_t at = problem_.positions.offsets(index_)[TokenLogprobsProblem::kEntropyUpstream];
    const Real rest = settled_rest(stats);
    const Real share = 1 / (1 + rest);
    const Real of_logprob =
        share *
        static_cast<Real>(tokens.logit_scale * tokens.upstream.load(offsets_[Tokens::kUpstream]));
    const Real linear = share * map.slope *
                        static_cast<Real>(tokens.logit_scale * problem_.entropy_upstream.load(at));
    const Real mean_below = stats.moment * share;
    const Real below = below_max(stats, map, 1);
    const Real power = std::exp(-map.slope * below);
    // Summing the other classes, in place of 1 - p, keeps a confident row's relative accuracy.
    const Real at_target =
        of_logprob * (rest + (1 - power)) + linear * weighted(power, below - mean_below);
    return {-of_logprob - linear * mean_below, linear, at_target * map.cap_derivative(logit_)};
  }

 private:
  using Tokens = CrossEntropyProblem;

  static LK_HOST_DEVICE Real settled_rest(const EntropyStats<Real>& stats) {
    return RowStats<Real>{stats.max, stats.rest, 0, 0}.settled_rest();
  }

  // (max - the id's key) * scale. The scan's vector tanh may differ from this one in the last bit,
  // which must not show when the id holds the maximum.
  LK_HOST_DEVICE Real below_max(const EntropyStats<Real>& stats, const LogitMap<Real>& map,
                                Real scale) const {
    const Real below = scaled_gap(stats.max, map.key(logit_), scale);
    return stats.argmax == id_ || below < 0 ? Real{0} : below;
  }

  const TokenLogprobsProblem& problem_;
  int64_t index_;
  Offsets<Tokens::kOperands> offsets_;
  int64_t id_;
  Real logit_ = 0;
};

}  // namespace logitkit
