// A position's divergence and gradient, from the sums over its two rows.
//
// On each side a class has a gap g = max logit - its logit, in nats, and e = exp(-g). So
// log(p / q) = g[student] - g[teacher] + PairNormalizers::log_ratio.
#pragma once

#include <cmath>
#include <cstdint>

#include "problems/divergence.h"
#include "rules/cross_entropy.h"

namespace logitkit {

// The sums of a run that does not read the mixture. `w` is DivergenceProblem::weighing_side, and
// `o` the other side.
enum KlSum : uint8_t {
  kGapSum,  // sum(e[w] * (g[o] - g[w]))
  // Above 0 if a class is -inf on side o alone. The KL is then infinite, even if that class's e[w]
  // underflows.
  kUnmatched,
  kStudentMoment,  // sum(e[student] * g[student])
  kPairSums
};
// A run that reads the mixture m has sum(e * log(probability / m)) at the index of each side.

struct PairStats {
  double max[2];
  double sum_exp_others[2];
  double sums[kPairSums];
};

// With E = exp_scale * e on each side, the gradient at a class is
//   for the forward KL    E[student] - E[teacher], which is `offset` at a class that is the maximum
//                         of both sides, where float could not subtract two numbers so close to 1
//   for the reverse KL    E[student] * (offset + g[teacher] - g[student])
//   with a mixture        E[student] * (offset + log(q / m))
// Under a softcap it is then multiplied by LogitMap::cap_derivative.
template <class Real>
struct DivergenceGradient {
  Real exp_scale[2];  // The student's is NaN if the whole gradient is.
  Real offset;
};

// All that the gradient needs to know of a position's two rows.
template <class Real>
struct SavedDivergence {
  Real max[2];
  Real log_ratio;
  DivergenceGradient<Real> gradient;  // For an upstream gradient of 1.
};
static_assert(sizeof(SavedDivergence<float>) == kDivergenceStats * sizeof(float));

template <class Real>
struct DivergenceRules {
  LogitMap<Real> maps[2];
  // Each side's share of the mixture. Neither underflows, so that log(probability / m) is finite.
  Real shares[2];

  static DivergenceRules of(const DivergenceProblem& problem) {
    constexpr double kLeast = sizeof(Real) == 4 ? 1e-30 : 1e-300;
    return {{LogitMap<Real>::of(problem.tokens.logit_scale, problem.tokens.softcap),
             LogitMap<Real>::of(problem.teacher_scale, problem.teacher_softcap)},
            {static_cast<Real>(1 - problem.beta),
             static_cast<Real>(problem.beta > kLeast ? problem.beta : kLeast)}};
  }
};

// Finishes position `index`. Its results are written only if `writes`, and are 0 unless it counts.
template <class Real>
LK_HOST_DEVICE SavedDivergence<Real> finish_divergence(const DivergenceProblem& problem,
                                                       int64_t index, bool counts,
                                                       const PairStats& stats, bool writes) {
  if (problem.stats_in != nullptr) {
    return static_cast<const SavedDivergence<Real>*>(problem.stats_in)[index];
  }
  using Tokens = CrossEntropyProblem;
  const Tokens& tokens = problem.tokens;
  const auto others = [&](int side) {
    return RowStats<double>{stats.max[side], stats.sum_exp_others[side], 0, 0}.others_or_nan();
  };
  const double student_inverse_sum = 1 / (1 + others(kStudent));
  const double teacher_inverse_sum = 1 / (1 + others(kTeacher));
  const double student_log_sum = std::log1p(others(kStudent));
  const double log_ratio = student_log_sum - std::log1p(others(kTeacher));

  double loss = 0;
  DivergenceGradient<double> unit{};
  if (problem.reads_mixture) {
    const double student_kl = stats.sums[kStudent] * student_inverse_sum;
    loss =
        problem.beta * stats.sums[kTeacher] * teacher_inverse_sum + (1 - problem.beta) * student_kl;
    unit = {{(1 - problem.beta) * student_inverse_sum, 0}, -student_kl};
  } else if (problem.weighing_side() == kTeacher) {
    loss = stats.sums[kUnmatched] > 0 ? infinity<double>()
                                      : stats.sums[kGapSum] * teacher_inverse_sum + log_ratio;
    unit = {{student_inverse_sum, teacher_inverse_sum},
            (others(kTeacher) - others(kStudent)) * student_inverse_sum * teacher_inverse_sum};
  } else {
    loss = stats.sums[kUnmatched] > 0 ? infinity<double>()
                                      : stats.sums[kGapSum] * student_inverse_sum - log_ratio;
    unit = {{std::isinf(loss) ? not_a_number<double>() : student_inverse_sum, 0},
            -log_ratio - loss};
  }
  if (log_ratio != log_ratio) loss = unit.exp_scale[kStudent] = log_ratio;

  if (writes && tokens.loss.data != nullptr) {
    // Rounding can take the divergence of two almost equal rows below 0.
    store_float(tokens.loss.data, tokens.loss.dtype,
                offset_of(tokens.positions, Tokens::kLoss, index), !counts || loss < 0 ? 0 : loss);
  }
  if (writes && !problem.reads_mixture) {
    if (problem.normalizers != nullptr) {
      problem.normalizers[index] = {{stats.max[kStudent], stats.max[kTeacher]}, log_ratio};
    }
    if (problem.entropies != nullptr) {
      const double entropy = student_log_sum + stats.sums[kStudentMoment] * student_inverse_sum;
      static_cast<Real*>(problem.entropies)[index] = static_cast<Real>(counts ? entropy : 0);
    }
  }
  const auto real = [&](double value) { return static_cast<Real>(counts ? value : 0); };
  const SavedDivergence<Real> saved{
      {real(stats.max[kStudent]), real(stats.max[kTeacher])},
      real(log_ratio),
      {{real(unit.exp_scale[kStudent]), real(unit.exp_scale[kTeacher])}, real(unit.offset)}};
  if (writes && problem.stats_out != nullptr) {
    static_cast<SavedDivergence<Real>*>(problem.stats_out)[index] = saved;
  }
  return saved;
}

// Multiplies the gradient of position `index` by its upstream gradient and the reduction's factor.
template <class Real>
LK_HOST_DEVICE DivergenceGradient<Real> scaled_gradient(const DivergenceProblem& problem,
                                                        int64_t index,
                                                        const DivergenceGradient<Real>& unit) {
  const CrossEntropyProblem& tokens = problem.tokens;
  if (tokens.grad.data == nullptr) return {};
  const int64_t at = offset_of(tokens.positions, CrossEntropyProblem::kUpstream, index);
  const double upstream = gradient_scale(tokens, 0) * load_number(tokens.upstream, at);
  const auto scaled = [&](Real value) { return static_cast<Real>(upstream * value); };
  const bool is_forward_kl = !problem.reads_mixture && problem.weighing_side() == kTeacher;
  return {{scaled(unit.exp_scale[kStudent]), scaled(unit.exp_scale[kTeacher])},
          is_forward_kl ? scaled(unit.offset) : unit.offset};
}

}  // namespace logitkit
