// The log-probability, the entropy and their gradient for one position.
#pragma once

#include <cmath>
#include <cstdint>

#include "problems/token_logprobs.h"
#include "rules/cross_entropy.h"

namespace logitkit {

// Statistics of the capped logits x of a row or a part of one. The first two are as in RowStats.
template <class Real>
struct EntropyStats {
  Real max;
  Real sum_exp_others;
  Real moment;  // sum(exp(slope * (x - max)) * (max - x))
  int64_t argmax;

  static LK_HOST_DEVICE EntropyStats empty() { return {-infinity<Real>(), 0, 0, 0}; }

  template <class To>
  LK_HOST_DEVICE EntropyStats<To> as() const {
    return {static_cast<To>(max), static_cast<To>(sum_exp_others), static_cast<To>(moment), argmax};
  }
};

template <class Real>
LK_HOST_DEVICE EntropyStats<Real> merge(const EntropyStats<Real>& a, const EntropyStats<Real>& b,
                                        Real slope) {
  const bool b_leads = b.max > a.max || (b.max == a.max && b.argmax < a.argmax);
  const EntropyStats<Real> high = b_leads ? b : a;
  const EntropyStats<Real> low = b_leads ? a : b;
  const Real drop = shift_of(high.max) - low.max;
  const Real factor = std::exp(-slope * drop);
  return {high.max, high.sum_exp_others + factor * (1 + low.sum_exp_others),
          high.moment + weighted(factor, low.moment + drop * (1 + low.sum_exp_others)),
          high.argmax};
}

// With e = exp(slope * (x - max)), the moments add e * (offset + square * e) + constant to the
// gradient at a class.
template <class Real>
struct MomentsGradient {
  Real offset;
  Real square;
  Real constant;
};

// Finishes the moments of position `index`, and writes them if `writes`. `sum_squares` is the sum
// of e^2 over the row, and `mean` the mean of its capped logits.
template <class Real>
LK_HOST_DEVICE MomentsGradient<Real> finish_moments(const TokenLogprobsProblem& problem,
                                                    int64_t index, Real sum_exp_others,
                                                    Real sum_squares, Real mean, Real slope,
                                                    bool writes) {
  const int64_t second = problem.positions.count + index;
  // In a confident row the maximum's own 1 rounds the other squares away. Their sum lies between 0
  // and the square of the others' sum, which bounds the error.
  const Real other_squares =
      std::fmin(std::fmax(sum_squares - 1, Real{0}), sum_exp_others * sum_exp_others);
  if (writes) {
    auto* const moments = static_cast<Real*>(problem.moments);
    moments[index] = slope * mean;
    moments[second] = std::log1p(other_squares) - 2 * std::log1p(sum_exp_others);
  }
  const auto* upstreams = static_cast<const Real*>(problem.moments_upstream);
  const auto scale = static_cast<Real>(problem.tokens.logit_scale);
  const Real twice = 2 * scale * upstreams[second];
  return {-twice / (1 + sum_exp_others), twice / (1 + other_squares),
          scale * upstreams[index] / static_cast<Real>(problem.tokens.num_classes)};
}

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
                              logits_offset() + id_ * tokens.logits.stride);
  }

  LK_HOST_DEVICE int64_t index() const { return index_; }
  LK_HOST_DEVICE int64_t id() const { return id_; }
  LK_HOST_DEVICE bool is_counted() const { return logitkit::is_counted(problem_.tokens.ids, id_); }
  LK_HOST_DEVICE int64_t logits_offset() const { return offsets_[Tokens::kLogits]; }
  LK_HOST_DEVICE int64_t grad_offset() const { return offsets_[Tokens::kGrad]; }

  // Every result of a position that is not counted.
  LK_HOST_DEVICE Real filler() const {
    return is_bad(problem_.tokens.ids, id_) ? not_a_number<Real>() : 0;
  }

  LK_HOST_DEVICE void write_results(const EntropyStats<Real>& stats,
                                    const LogitMap<Real>& map) const {
    const CrossEntropyProblem& tokens = problem_.tokens;
    if (is_bad(tokens.ids, id_)) tokens.faults.report(index_, id_);
    Real logprob = filler();
    Real entropy = filler();
    const Real sum_exp_others = others_or_nan(stats);
    if (is_counted() && (tokens.loss.data != nullptr || problem_.entropy.data != nullptr)) {
      const Real log_sum = std::log1p(sum_exp_others);
      logprob = -map.gap_slope * below_max(stats, map, map.gap_scale) - log_sum;
      entropy = entropy_of(sum_exp_others, stats.moment, map.slope, log_sum);
    }
    if (tokens.loss.data != nullptr) {
      store_float(tokens.loss.data, tokens.loss.dtype, offsets_[Tokens::kLoss], logprob);
    }
    if (problem_.entropy.data != nullptr) {
      store_float(problem_.entropy.data, problem_.entropy.dtype,
                  problem_.positions.offsets(index_)[TokenLogprobsProblem::kEntropy], entropy);
    }
    if (problem_.correct != nullptr) {
      problem_.correct[index_] =
          is_counted() && sum_exp_others == sum_exp_others && stats.argmax == id_;
    }
  }

  // For a counted position.
  LK_HOST_DEVICE EntropyGradient<Real> gradient(const EntropyStats<Real>& stats,
                                                const LogitMap<Real>& map) const {
    const CrossEntropyProblem& tokens = problem_.tokens;
    const int64_t at = problem_.positions.offsets(index_)[TokenLogprobsProblem::kEntropyUpstream];
    const auto scaled = [&](const NumberSource& upstream, int64_t offset) {
      return static_cast<Real>(tokens.logit_scale * load_number(upstream, offset));
    };
    const Real below = below_max(stats, map, 1);
    EntropyGradient<Real> result = entropy_gradient(
        others_or_nan(stats), stats.moment, map.slope, below, std::exp(-map.slope * below),
        scaled(tokens.upstream, offsets_[Tokens::kUpstream]),
        scaled(problem_.entropy_upstream, at));
    result.at_target *= map.cap_derivative(logit_);
    return result;
  }

 private:
  using Tokens = CrossEntropyProblem;

  static LK_HOST_DEVICE Real others_or_nan(const EntropyStats<Real>& stats) {
    return RowStats<Real>{stats.max, stats.sum_exp_others, 0, 0}.others_or_nan();
  }

  // (max - the id's capped logit) * scale. The scan's vector tanh may differ from this one in the
  // last bit, which must not show when the id holds the maximum.
  LK_HOST_DEVICE Real below_max(const EntropyStats<Real>& stats, const LogitMap<Real>& map,
                                Real scale) const {
    const Real below = scaled_gap(stats.max, map.capped_logit(logit_), scale);
    return stats.argmax == id_ || below < 0 ? Real{0} : below;
  }

  const TokenLogprobsProblem& problem_;
  int64_t index_;
  Offsets<Tokens::kOperands> offsets_;
  int64_t id_;
  Real logit_ = 0;
};

}  // namespace logitkit
