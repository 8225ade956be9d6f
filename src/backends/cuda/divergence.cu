// The divergence, as a row operator. rules/divergence.h has the mathematics.
#include "core/runtime.h"
#include "rules/divergence.h"

#include <limits>

#include "backends/cuda/rows/reduce.cuh"

namespace logitkit::cuda {
namespace {

// The row reduction loads inputs of one type. So unless kSameDType, the teacher is no input of it,
// and each pack of the teacher is loaded where it is needed.
template <class T, bool kSameDType>
class DivergenceRow : public RowOperator<T, kSameDType ? 2 : 1> {
 public:
  using Real = RealOf<T>;
  using Values = Real[kSameDType ? 2 : 1][kPack<T>];
  using Stats = OnlineStats<Real, 2, kPairSums>;
  static constexpr int kResidentBlocks = sizeof(T) == 8 || !kSameDType ? 1 : 2;
  struct Args {
    DivergenceProblem problem;
    DivergenceRules<Real> rules;
  };
  using Factors = SavedDivergence<Real>;  // But its gradient is that of scaled_gradient.

  __device__ DivergenceRow(const Args& args, int64_t row)
      : problem_(args.problem), rules_(args.rules), row_(row) {
    const AxisTensor<const void>& mask = tokens().target;
    counts_ = is_counted(tokens().ids, load_integer(mask.data, mask.dtype, at(Tokens::kTarget)));
    teacher_offset_ = at(DivergenceProblem::kTeacherOperand);
    if (!problem_.reads_mixture || problem_.stats_in != nullptr) return;
    const PairNormalizers& whole = problem_.normalizers[row];
    row_max_[kStudent] = static_cast<Real>(whole.max[kStudent]);
    row_max_[kTeacher] = static_cast<Real>(whole.max[kTeacher]);
    log_ratio_ = static_cast<Real>(whole.log_ratio);
  }

  __device__ bool is_skipped() const { return !counts_; }
  __device__ Real slope_log2(int side) const { return rules_.maps[side].slope_log2; }
  __device__ Row<const T> input(int side) const {
    if (side == kTeacher) return Row<const T>::of(problem_.teacher, teacher_offset_, size());
    return Row<const T>::of(tokens().logits, at(Tokens::kLogits), size());
  }
  __device__ Row<T> output() const { return Row<T>::of(tokens().grad, at(Tokens::kGrad), size()); }

  __device__ void accumulate(Stats& stats, Values& values, PackPlace place) const {
    Real(&s)[kPack<T>] = values[0];
    Real t[kPack<T>];
    load_teacher(values, place, t);
    PackCap<Real>{rules_.maps[kStudent]}.apply(s);
    Real exps[2][kPack<T>];
    // `rescale` reads both sides' sums, so both maxima must rise before either sum takes the pack.
    raise_max_to(*this, stats, kTeacher, t);
    add_logits(*this, stats, kStudent, s, exps[kStudent]);
    add_logits(*this, stats, kTeacher, t, exps[kTeacher]);
    Real sums[kPairSums] = {};
    if (problem_.reads_mixture) {
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) {
        const LogRatios logs = log_ratios(s[j], t[j], row_max_, log_ratio_);
        sums[kStudent] += exps[kStudent][j] * logs.student;
        sums[kTeacher] += exps[kTeacher][j] * logs.teacher;
      }
    } else {
      const bool reverse = problem_.weighing_side() == kStudent;
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) {
        const Real student_gap = gap(kStudent, shift_of(stats.max[kStudent]), s[j]);
        const Real excess = student_gap - gap(kTeacher, shift_of(stats.max[kTeacher]), t[j]);
        sums[kGapSum] += (reverse ? -exps[kStudent][j] : exps[kTeacher][j]) * excess;
        sums[kStudentMoment] += exps[kStudent][j] * student_gap;
        if ((reverse ? t[j] : s[j]) == -infinity<Real>() && s[j] != t[j]) sums[kUnmatched] = 1;
      }
    }
#pragma unroll
    for (int k = 0; k < kPairSums; ++k) stats.sums[k] += sums[k];
  }

  __device__ void rescale(Stats& stats, int side, Real max, Real decay) const {
    if (problem_.reads_mixture) {
      stats.sums[side] = weighted(decay, stats.sums[side]);
      return;
    }
    const Real growth = gap(side, max, stats.max[side]);
    Real& sum = stats.sums[kGapSum];
    if (side == problem_.weighing_side()) {
      sum = weighted(decay, sum - stats.sum_exp(side) * growth);
    } else {
      sum += stats.sum_exp(1 - side) * growth;
    }
    Real& moment = stats.sums[kStudentMoment];
    if (side == kStudent) moment = weighted(decay, moment + stats.sum_exp(kStudent) * growth);
  }

  __device__ Factors finish(Stats stats, const LaneGroup& /*lanes*/, bool leads) const {
    const PairStats row{{stats.max[kStudent], stats.max[kTeacher]},
                        {stats.sum_exp_others(kStudent), stats.sum_exp_others(kTeacher)},
                        {stats.sums[0], stats.sums[1], stats.sums[2]}};
    Factors factors = finish_divergence<Real>(problem_, row_, counts_, row, leads);
    factors.gradient = scaled_gradient(problem_, row_, factors.gradient);
    return factors;
  }

  __device__ void elements(const Factors& row, Values& values, PackPlace place) const {
    Real(&s)[kPack<T>] = values[0];
    Real t[kPack<T>];
    load_teacher(values, place, t);
    const DivergenceGradient<Real>& gradient = row.gradient;
    const auto scaled_exp = [&](int side, Real logit) {
      return gradient.exp_scale[side] * fast_exp2((logit - row.max[side]) * slope_log2(side));
    };
    PackCap<Real>{rules_.maps[kStudent]}.backward(s, [&] {
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) {
        const Real student = scaled_exp(kStudent, s[j]);
        if (problem_.reads_mixture) {
          s[j] =
              student * (gradient.offset + log_ratios(s[j], t[j], row.max, row.log_ratio).student);
        } else if (problem_.weighing_side() == kTeacher) {
          const bool is_top = s[j] == row.max[kStudent] && t[j] == row.max[kTeacher];
          s[j] = is_top ? gradient.offset : student - scaled_exp(kTeacher, t[j]);
        } else {
          s[j] = student * (gradient.offset + (gap(kTeacher, row.max[kTeacher], t[j]) -
                                               gap(kStudent, row.max[kStudent], s[j])));
        }
      }
    });
  }

 private:
  using Tokens = CrossEntropyProblem;

  struct LogRatios {
    Real student;  // log(q / m)
    Real teacher;  // log(p / m)
  };

  __device__ const Tokens& tokens() const { return problem_.tokens; }
  __device__ int64_t size() const { return tokens().num_classes; }
  __device__ int64_t at(int operand) const { return offset_of(tokens().positions, operand, row_); }

  // Gives the teacher's capped logits.
  __device__ void load_teacher(const Values& values, PackPlace place, Real (&t)[kPack<T>]) const {
    if constexpr (!kSameDType) {
      load_numbers<T>(problem_.teacher, teacher_offset_, size(), place.first(), t);
    }
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) {
      if constexpr (kSameDType) {
        t[j] = values[kTeacher][j];
      } else if (j >= place.distance_to(size())) {
        t[j] = -infinity<Real>();
      }
    }
    PackCap<Real>{rules_.maps[kTeacher]}.apply(t);
  }

  // It is finite even for a logit of -inf, so that its product with an exponential of 0 is 0.
  __device__ Real gap(int side, Real max, Real logit) const {
    const LogitMap<Real>& map = rules_.maps[side];
    return std::fmin(map.gap_slope * scaled_gap(max, logit, map.gap_scale),
                     std::numeric_limits<Real>::max());
  }

  // The formula of Mixture::log_ratios in the CPU's divergence.cpp.
  __device__ LogRatios log_ratios(Real student, Real teacher, const Real (&max)[2],
                                  Real log_ratio) const {
    const Real d =
        gap(kStudent, max[kStudent], student) - gap(kTeacher, max[kTeacher], teacher) + log_ratio;
    const Real own = d > 0 ? rules_.shares[kTeacher] : rules_.shares[kStudent];
    const Real other = d > 0 ? rules_.shares[kStudent] : rules_.shares[kTeacher];
    const Real r = fast_exp2(-std::abs(d) * kLog2E<Real>);
    const Real higher =
        std::log1p(other * -std::expm1(-std::abs(d)) * fast_reciprocal(own + other * r));
    return {higher - std::fmax(d, Real{0}), higher + std::fmin(d, Real{0})};
  }

  const DivergenceProblem& problem_;
  const DivergenceRules<Real>& rules_;
  int64_t row_;
  int64_t teacher_offset_;
  bool counts_;
  Real row_max_[2] = {};
  Real log_ratio_ = 0;
};

template <class T, bool kSameDType>
void run_rows(Runtime& runtime, const DivergenceProblem& problem) {
  const CrossEntropyProblem& tokens = problem.tokens;
  const Spans spans =
      Spans::of<T>(tokens.positions.count, tokens.num_classes, tokens.classes_are_inner);
  RowReduction<DivergenceRow<T, kSameDType>>(
      runtime,
      {{problem, DivergenceRules<RealOf<T>>::of(problem)},
       spans,
       problem.stats_in == nullptr,
       tokens.wants_grads()},
      tokens.logits.stride == 1 && (problem.teacher.stride == 1 || !kSameDType))
      .run();
}

}  // namespace

void divergence(Runtime& runtime, const DivergenceProblem& problem) {
  visit_float(problem.tokens.logits.dtype, [&](auto type) {
    using T = decltype(type);
    if (problem.teacher.dtype == dtype_of<T>()) return run_rows<T, true>(runtime, problem);
    run_rows<T, false>(runtime, problem);
  });
}

}  // namespace logitkit::cuda
