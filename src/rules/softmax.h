// Turns a row's statistics into what the softmax family needs to write its results.
//
// For the two kinds that sum the upstream gradient g, RowStats::mass holds a part's share of dot:
// sum(g) for log_softmax, and sum(exp(x - the part's max) * g) for softmax.
#pragma once

#include <cmath>
#include <cstdint>

#include "problems/softmax.h"
#include "rules/row_stats.h"

namespace logitkit {

using SoftmaxOffsets = Offsets<SoftmaxProblem::kOperands>;

// p = exp(x - reference) * scale, and log(p) = x - reference - log_sum. SoftmaxKind defines dot.
template <class Real>
struct SoftmaxFactors {
  Real reference;
  Real scale;
  Real log_sum;
  Real dot;
};

// A NaN and a +inf both make the statistics NaN, but logsumexp is +inf for the second. So for
// logsumexp alone, such a row is read again by row_has_nan.
template <class Real>
LK_HOST_DEVICE bool must_look_for_nan(const SoftmaxProblem& problem, const RowStats<Real>& stats) {
  return stats.sum_exp_others != stats.sum_exp_others &&
         (problem.kind == SoftmaxKind::kLogSumExp ||
          problem.kind == SoftmaxKind::kLogSumExpBackward);
}

// Looks at the elements first, first + step, and so on.
LK_HOST_DEVICE bool row_has_nan(const SoftmaxProblem& problem, const SoftmaxOffsets& at,
                                int64_t first, int64_t step) {
  const AxisTensor<const void>& input = problem.input;
  for (int64_t i = first; i < problem.size; i += step) {
    const auto value =
        load_float<double>(input.data, input.dtype, at[SoftmaxProblem::kInput] + i * input.stride);
    if (value != value) return true;
  }
  return false;
}

// `sum_is_infinite` says that must_look_for_nan held and that the row has no NaN.
template <class Real>
LK_HOST_DEVICE SoftmaxFactors<Real> softmax_factors(const SoftmaxProblem& problem,
                                                    const SoftmaxOffsets& at,
                                                    const RowStats<Real>& stats,
                                                    bool sum_is_infinite) {
  const SoftmaxKind kind = problem.kind;
  const Real others = sum_is_infinite ? 0 : stats.others_or_nan();
  SoftmaxFactors<Real> result{sum_is_infinite ? infinity<Real>() : shift_of(stats.max),
                              1 / (1 + others), 0, stats.mass};
  if (kind == SoftmaxKind::kSoftmaxBackward) {
    result.dot *= result.scale;
  } else if (kind == SoftmaxKind::kLogSumExpBackward) {
    result.dot = load_float<Real>(problem.upstream.data, problem.upstream.dtype,
                                  at[SoftmaxProblem::kUpstream]);
  } else if (kind == SoftmaxKind::kLogSumExp && stats.max == -infinity<Real>() &&
             stats.sum_exp_others == stats.sum_exp_others) {
    result.log_sum = -infinity<Real>();
  } else if (kind == SoftmaxKind::kLogSoftmax || !problem.writes_elements()) {
    result.log_sum = std::log1p(others);
  }
  return result;
}

// Writes the result of a kind that has one for each row.
template <class Real>
LK_HOST_DEVICE void write_row_result(const SoftmaxProblem& problem, const SoftmaxOffsets& at,
                                     const SoftmaxFactors<Real>& row) {
  const int64_t offset = at[SoftmaxProblem::kOut];
  if (problem.kind == SoftmaxKind::kLogSumExp) {
    store_float(problem.out.data, problem.out.dtype, offset, row.reference + row.log_sum);
  } else {
    static_cast<double*>(problem.out.data)[offset] = row.reference;
    static_cast<double*>(problem.out.data)[offset + 1] = row.log_sum;
  }
}

}  // namespace logitkit
