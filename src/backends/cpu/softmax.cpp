// The softmax family on the CPU, as an operator of the row reduction.
#include "rules/softmax.h"

#include <cmath>

#include "backends/cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/softmax.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/rows/loops-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

using Problem = SoftmaxProblem;
using Kind = SoftmaxKind;

// The indices of the factors of the second pass.
enum Factor { kDot, kLogSum };

struct LogSoftmax {
  static constexpr int kInputs = 1;
  static constexpr int kLogitInputs = 1;
  static constexpr bool kReadsOnlyExps = false;
  static constexpr bool kIsLogitsGradient = false;

  template <class At>
  HWY_INLINE auto operator()(const At& at) const {
    return (at.input[0] - at.max[0]) - at.factor[kLogSum];
  }
};

// The formulas of the two kinds that have an upstream gradient g for each element, which is the
// second input. Their one sum is `dot`, for softmax still times the sum of exponentials.
template <Kind kKind>
struct Backward {
  static constexpr int kInputs = 2;
  static constexpr int kLogitInputs = 1;
  static constexpr int kSums = 1;
  static constexpr bool kReadsOnlyExps = true;
  static constexpr bool kIsLogitsGradient = true;
  static constexpr bool kOfSoftmax = kKind == Kind::kSoftmaxBackward;

  template <class At, class V>
  HWY_INLINE void accumulate(const At& at, V* dot) const {
    *dot = kOfSoftmax ? hn::MulAdd(at.exp[0], at.input[1], *dot) : *dot + at.input[1];
  }

  static void rescale(const Rise* rises, double* dot) { *dot *= kOfSoftmax ? rises[0].decay : 1; }

  template <class At>
  HWY_INLINE auto operator()(const At& at) const {
    return kOfSoftmax ? at.exp[0] * (at.input[1] - at.factor[kDot])
                      : hn::NegMulAdd(at.exp[0], at.factor[kDot], at.input[1]);
  }
};

// The work for each position. It is done a tile at a time, so that it vectorises.
template <class Real>
class Softmax final : public RowOperator<Real> {
 public:
  explicit Softmax(const Problem& problem) : problem_(problem) {
    this->num_positions = problem.rows.count;
    this->num_classes = problem.size;
    this->classes_are_inner = problem.axis_is_inner;
    this->inputs[0] = {problem.input, Problem::kInput};
    this->inputs[1] = {problem.upstream, Problem::kUpstream};
    this->output = {problem.out, Problem::kOut};
    // So that the argmax of the probabilities is that of the logits.
    this->may_guess = problem.kind != Kind::kSoftmax;
  }

  void run(Runtime& runtime) const {
    switch (problem_.kind) {
      case Kind::kLogSoftmax:
        return reduce(runtime, NoSums(), LogSoftmax());
      case Kind::kSoftmaxBackward:
        return reduce(runtime, Backward<Kind::kSoftmaxBackward>(),
                      Backward<Kind::kSoftmaxBackward>());
      case Kind::kLogSoftmaxBackward:
        return reduce(runtime, Backward<Kind::kLogSoftmaxBackward>(),
                      Backward<Kind::kLogSoftmaxBackward>());
      default:
        return reduce(runtime, NoSums(), ScaledExps());
    }
  }

  void open(RowTile<Real>& tile) const override {
    tile.locate(problem_.rows, tile.index, this->tile_size());
    std::fill_n(tile.active, tile.size, Real{1});
  }

  void finish(RowTile<Real>& tile) const override {
    if (!find_usual_factors(tile)) find_unusual_factors(tile);
    const int64_t size = tile.size;
    Real* log_sum = tile.factors[kLogSum];
    if (problem_.kind == Kind::kLogSumExpBackward) {
      Real* dot = tile.factors[kDot];
      for (const Run& run : tile.runs()) {
        copy_to_buffer(patch_of(tile, problem_.upstream, Problem::kUpstream).column(run, 0),
                       run.length, dot + run.at);
      }
      for (int64_t p = 0; p < size; ++p) tile.exp_scale[0][p] *= dot[p];
    } else if (problem_.kind == Kind::kLogSumExp) {
      for (int64_t p = 0; p < size; ++p) log_sum[p] += tile.stats.max[0][p];
      for (const Run& run : tile.runs()) {
        store_block(log_sum + run.at, run.length,
                    patch_of(tile, problem_.out, Problem::kOut).column(run, 0));
      }
    } else if (problem_.kind == Kind::kNormalizers) {
      for_each_position(tile, [&](int64_t p, const SoftmaxOffsets& at) {
        write_row_result<Real>(problem_, at,
                               {.reference = tile.stats.max[0][p], .log_sum = log_sum[p]});
      });
    }
  }

 private:
  template <class Sums, class Formula>
  void reduce(Runtime& runtime, const Sums& sums, const Formula& formula) const {
    reduce_rows(runtime, *this, sums, true, formula, problem_.writes_elements());
  }

  template <class Visitor>
  static void for_each_position(const TilePositions& tile, const Visitor& visit) {
    for (const Run& run : tile.runs()) {
      for (int64_t i = 0; i < run.length; ++i) {
        visit(run.at + i, tile.offsets<Problem::kOperands>(run, i));
      }
    }
  }

  static HWY_INLINE RowStats<Real> stats_at(const RowTile<Real>& tile, int64_t p) {
    return {tile.stats.max[0][p], tile.stats.sum_exp_others[0][p], 0, 0};
  }

  // softmax_factors for rows that have probabilities. Returns whether all do.
  bool find_usual_factors(RowTile<Real>& tile) const {
    const int64_t size = tile.size;
    int unusual = 0;
    for (int64_t p = 0; p < size; ++p) {
      const Real others = stats_at(tile, p).others_or_nan();
      unusual |= others != others ? 1 : 0;
    }
    for (int64_t p = 0; p < size; p += kLanes<Real>) {
      const Vec<Real> others = load(tile.stats.sum_exp_others[0] + p);
      if (problem_.kind == Kind::kLogSoftmax || !problem_.writes_elements()) {
        store(log_one_plus(others), tile.factors[kLogSum] + p);
        continue;
      }
      const Vec<Real> scale = splat(Real{1}) / (splat(Real{1}) + others);
      const Vec<Real> dot = load(tile.stats.sums[0] + p);
      store(scale, tile.exp_scale[0] + p);
      store(problem_.kind == Kind::kSoftmaxBackward ? dot * scale : dot, tile.factors[kDot] + p);
    }
    return unusual == 0;
  }

  HWY_NOINLINE void find_unusual_factors(RowTile<Real>& tile) const {
    for_each_position(tile, [&](int64_t p, const SoftmaxOffsets& at) {
      const RowStats<Real> stats = stats_at(tile, p);
      if (!std::isnan(stats.others_or_nan())) return;
      const bool infinite = must_look_for_nan(problem_, stats) && !row_has_nan(problem_, at, 0, 1);
      const SoftmaxFactors<Real> factors = softmax_factors(problem_, at, stats, infinite);
      tile.stats.max[0][p] = factors.reference;
      tile.exp_scale[0][p] = factors.scale;
      tile.factors[kLogSum][p] = factors.log_sum;
      if (std::isnan(factors.scale)) tile.active[p] = not_a_number<Real>();
    });
  }

  const Problem& problem_;
};

}  // namespace

void softmax_rows(Runtime& runtime, const Problem& problem) {
  if (problem.input.dtype == DType::kFloat64) return Softmax<double>(problem).run(runtime);
  Softmax<float>(problem).run(runtime);
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {

void softmax(Runtime& runtime, const SoftmaxProblem& problem) {
  if (problem.size > 0) return LK_SIMD_KERNEL(runtime.simd_target, softmax_rows)(runtime, problem);
  for (int64_t row = 0; row < problem.rows.count; ++row) {
    const SoftmaxOffsets at = problem.rows.offsets(row);
    write_row_result(problem, at, softmax_factors(problem, at, RowStats<double>::empty(), false));
  }
}

}  // namespace logitkit::cpu
#endif
