// The softmax family, as a row operator.
#include "core/runtime.h"
#include "rules/softmax.h"

#include "backends/cuda/rows/reduce.cuh"

namespace logitkit::cuda {
namespace {

// The second input, for the kinds that have one, is the upstream gradient g.
template <class T, int kInputs>
class SoftmaxRow : public RowOperator<T, kInputs> {
 public:
  using Real = RealOf<T>;
  using Values = Real[kInputs][kPack<T>];
  using Args = SoftmaxProblem;
  using Stats = OnlineStats<Real, 1, kInputs - 1>;  // With g, sums[0] is RowStats::mass.
  using Factors = SoftmaxFactors<Real>;

  __device__ SoftmaxRow(const Args& problem, int64_t row)
      : problem_(problem), at_(problem.rows.offsets(row)) {}

  __device__ Row<const T> input(int i) const {
    return i == 0 ? Row<const T>::of(problem_.input, at_[Args::kInput], problem_.size)
                  : Row<const T>::of(problem_.upstream, at_[Args::kUpstream], problem_.size);
  }
  __device__ Row<T> output() const {
    return Row<T>::of(problem_.out, at_[Args::kOut], problem_.size);
  }
  static __device__ T padding(int i) { return narrow<T>(i == 0 ? -infinity<Real>() : 0); }
  static __device__ Real slope_log2(int /*i*/) { return kLog2E<Real>; }

  __device__ void accumulate(Stats& stats, const Values& values, PackPlace /*place*/) const {
    Real exps[kPack<T>];
    add_logits(*this, stats, 0, values[0], exps);
    if constexpr (kInputs == 2) {
      Real dot = 0;
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) dot += values[1][j] * (weighs_upstream() ? exps[j] : 1);
      stats.sums[0] += dot;
    }
  }

  __device__ void rescale(Stats& stats, int /*i*/, Real /*max*/, Real decay) const {
    if (weighs_upstream()) stats.sums[0] *= decay;
  }

  __device__ Factors finish(Stats stats, const LaneGroup& lanes, bool leads) const {
    const RowStats<Real> row{stats.max[0], stats.sum_exp_others(0),
                             kInputs == 2 ? stats.sums[0] : 0, 0};
    const bool is_infinite =
        kInputs == 1 && must_look_for_nan(problem_, row) &&
        lanes.sum(row_has_nan(problem_, at_, lanes.lane, lanes.size) ? 1 : 0) == 0;
    const Factors factors = softmax_factors(problem_, at_, row, is_infinite);
    if (leads && !problem_.writes_elements()) write_row_result(problem_, at_, factors);
    return factors;
  }

  // The formulas are those of SoftmaxKind.
  __device__ void elements(const Factors& row, Values& values, PackPlace /*place*/) const {
    if (kInputs == 1 && problem_.kind == SoftmaxKind::kLogSoftmax) {
#pragma unroll
      for (Real& x : values[0]) x = (x - row.reference) - row.log_sum;
      return;
    }
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) {
      const Real p = fast_exp2((values[0][j] - row.reference) * kLog2E<Real>) * row.scale;
      if constexpr (kInputs == 1) {
        values[0][j] = p * (problem_.kind == SoftmaxKind::kSoftmax ? 1 : row.dot);
      } else {
        const Real g = values[1][j];
        values[0][j] = weighs_upstream() ? p * (g - row.dot) : g - p * row.dot;
      }
    }
  }

 private:
  __device__ bool weighs_upstream() const {
    return kInputs == 2 && problem_.kind == SoftmaxKind::kSoftmaxBackward;
  }

  const SoftmaxProblem& problem_;
  SoftmaxOffsets at_;
};

template <class T, int kInputs>
void run(Runtime& runtime, const SoftmaxProblem& problem) {
  const Spans spans = Spans::of<T>(problem.rows.count, problem.size, problem.axis_is_inner);
  RowReduction<SoftmaxRow<T, kInputs>>(
      runtime, {problem, spans, true, problem.writes_elements()},
      problem.input.stride == 1 && (kInputs == 1 || problem.upstream.stride == 1))
      .run();
}

}  // namespace

void softmax(Runtime& runtime, const SoftmaxProblem& problem) {
  visit_float(problem.input.dtype, [&](auto type) {
    using T = decltype(type);
    problem.sums_upstream() ? run<T, 2>(runtime, problem) : run<T, 1>(runtime, problem);
  });
}

}  // namespace logitkit::cuda
