// The divergence on the CPU, as an operator of the row reduction. rules/divergence.h has the
// mathematics.
#include "rules/divergence.h"

#include <limits>

#include "backends/cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/divergence.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/targets-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

template <class Real>
struct PairFormulas {
  static constexpr int kInputs = 2;
  static constexpr int kLogitInputs = 2;
  static constexpr bool kReadsOnlyExps = false;
  static constexpr bool kIsLogitsGradient = true;
  // The error of a guessed exponential would exceed the divergence of two similar rows.
  static constexpr bool kIsLean = true;

  DivergenceRules<Real> rules;

  // It is finite even for a logit of -inf, so that its product with an exponential of 0 is 0.
  HWY_INLINE Vec<Real> gap(int side, Vec<Real> max, Vec<Real> logit) const {
    const Vec<Real> scale = splat(rules.maps[side].gap_scale);
    return at_most(hn::NegMulAdd(logit, scale, max * scale) * splat(rules.maps[side].gap_slope),
                   splat(std::numeric_limits<Real>::max()));
  }
};

// The sums are those of KlSum.
template <class Real>
struct Kl : PairFormulas<Real> {
  static constexpr int kSums = kPairSums;
  enum Factor { kOffset };

  int weighing_side;

  template <class At>
  HWY_INLINE void accumulate(const At& at, Vec<Real>* sums) const {
    const Vec<Real> gaps[] = {this->gap(kStudent, at.max[kStudent], at.input[kStudent]),
                              this->gap(kTeacher, at.max[kTeacher], at.input[kTeacher])};
    const auto add = [&](int w, int o) LK_INLINE_LAMBDA {
      const Vec<Real> masked = splat(-infinity<Real>());
      const auto unmatched = hn::And(hn::Eq(at.input[o], masked), hn::Gt(at.input[w], masked));
      sums[kGapSum] = hn::MulAdd(at.exp[w], gaps[o] - gaps[w], sums[kGapSum]);
      sums[kUnmatched] = hn::IfThenElse(unmatched, splat(Real{1}), sums[kUnmatched]);
    };
    weighing_side == kTeacher ? add(kTeacher, kStudent) : add(kStudent, kTeacher);
    sums[kStudentMoment] = hn::MulAdd(at.exp[kStudent], gaps[kStudent], sums[kStudentMoment]);
  }

  void rescale(const Rise* rises, double* sums) const {
    const auto growth = [&](int side) {
      return rises[side].scaled_gap * this->rules.maps[side].gap_slope;
    };
    const auto move = [](const Rise& weights, double by, double& sum) {
      sum = weighted(weights.decay, sum + weights.sum_exp * by);
    };
    move(rises[weighing_side], growth(1 - weighing_side) - growth(weighing_side), sums[kGapSum]);
    move(rises[kStudent], growth(kStudent), sums[kStudentMoment]);
  }

  template <class At>
  HWY_INLINE Vec<Real> operator()(const At& at) const {
    if (weighing_side == kTeacher) {
      const auto is_top = hn::And(hn::Eq(at.input[kStudent], at.max[kStudent]),
                                  hn::Eq(at.input[kTeacher], at.max[kTeacher]));
      return hn::IfThenElse(is_top, at.factor[kOffset], at.exp[kStudent] - at.exp[kTeacher]);
    }
    const Vec<Real> difference = this->gap(kTeacher, at.max[kTeacher], at.input[kTeacher]) -
                                 this->gap(kStudent, at.max[kStudent], at.input[kStudent]);
    return at.exp[kStudent] * (at.factor[kOffset] + difference);
  }
};

template <class Real>
struct Mixture : PairFormulas<Real> {
  static constexpr int kSums = 2;
  // In the first pass, the factor at each side's index is the maximum of its whole row.
  enum Factor { kOffset, kLogRatio = 2 };

  // log(q / m) and log(p / m). With d = log(p / q), let h be the side with the higher probability
  // and r = exp(-|d|). Then h / m = 1 + share[other] * (1 - r) / (share[h] + share[other] * r),
  // a form that keeps its digits both where the sides agree and where a share is tiny.
  template <class At>
  HWY_INLINE Pair<Real> log_ratios(const At& at, const Vec<Real>* max) const {
    const Vec<Real> d = this->gap(kStudent, max[kStudent], at.input[kStudent]) -
                        this->gap(kTeacher, max[kTeacher], at.input[kTeacher]) +
                        at.factor[kLogRatio];
    const Vec<Real> zero = splat(Real{0});
    const auto teacher_is_higher = hn::Gt(d, zero);
    const Vec<Real> student = splat(this->rules.shares[kStudent]);
    const Vec<Real> teacher = splat(this->rules.shares[kTeacher]);
    const Vec<Real> own = hn::IfThenElse(teacher_is_higher, teacher, student);
    const Vec<Real> other = hn::IfThenElse(teacher_is_higher, student, teacher);
    const auto r = Exp2<Real>(std::numbers::log2e_v<Real>).with_minus_one(hn::Neg(hn::Abs(d)));
    const Vec<Real> higher =
        log_one_plus(other * hn::Neg(r.minus_one) / hn::MulAdd(other, r.exp, own));
    return {higher - hn::Max(d, zero), higher + hn::Min(d, zero)};
  }

  template <class At>
  HWY_INLINE void accumulate(const At& at, Vec<Real>* sums) const {
    const Pair<Real> logs = log_ratios(at, at.factor);
    sums[kStudent] = hn::MulAdd(at.exp[kStudent], logs.first, sums[kStudent]);
    sums[kTeacher] = hn::MulAdd(at.exp[kTeacher], logs.second, sums[kTeacher]);
  }

  static void rescale(const Rise* rises, double* sums) {
    for (const int side : {kStudent, kTeacher})
      sums[side] = weighted(rises[side].decay, sums[side]);
  }

  template <class At>
  HWY_INLINE Vec<Real> operator()(const At& at) const {
    return at.exp[kStudent] * (at.factor[kOffset] + log_ratios(at, at.max).first);
  }
};

template <class Real>
class Divergence final : public RowOperator<Real> {
 public:
  explicit Divergence(const DivergenceProblem& problem)
      : problem_(problem), rules_(DivergenceRules<Real>::of(problem)) {
    describe_logits(problem.tokens, *this);
    this->inputs[kTeacher] = {problem.teacher, DivergenceProblem::kTeacherOperand};
    this->maps[kTeacher] = rules_.maps[kTeacher];
    this->has_targets = false;
  }

  void run(Runtime& runtime) const {
    const auto reduce = [&](const auto& formulas) {
      reduce_rows(runtime, *this, formulas, scans(), formulas,
                  problem_.tokens.grad.data != nullptr);
    };
    if (problem_.reads_mixture) return reduce(Mixture<Real>{{rules_}});
    reduce(Kl<Real>{{rules_}, problem_.weighing_side()});
  }

  void open(RowTile<Real>& tile) const override {
    tile.locate(problem_.tokens.positions, tile.index, this->tile_size());
    read_targets(problem_.tokens, tile);
    for (int64_t p = 0; p < tile.size && problem_.reads_mixture && scans(); ++p) {
      const PairNormalizers& row = problem_.normalizers[tile.first + p];
      for (const int side : {kStudent, kTeacher}) {
        tile.factors[side][p] = static_cast<Real>(row.max[side]);
      }
      tile.factors[Mixture<Real>::kLogRatio][p] = static_cast<Real>(row.log_ratio);
    }
  }

  void finish(RowTile<Real>& tile) const override {
    for (int64_t p = 0; p < tile.size; ++p) {
      const int64_t index = tile.first + p;
      const SavedDivergence<Real> row = finish_divergence<Real>(
          problem_, index, tile.active[p] == 1, scans() ? scanned(tile, p) : PairStats{}, true);
      const DivergenceGradient<Real> gradient = scaled_gradient(problem_, index, row.gradient);
      for (const int side : {kStudent, kTeacher}) tile.stats.max[side][p] = row.max[side];
      set_gradient(tile, p, gradient.exp_scale[kStudent], Real{0});
      tile.exp_scale[kTeacher][p] = gradient.exp_scale[kTeacher];
      tile.factors[0][p] = gradient.offset;
      tile.factors[Mixture<Real>::kLogRatio][p] = row.log_ratio;
    }
  }

 private:
  bool scans() const { return problem_.stats_in == nullptr; }

  PairStats scanned(const RowTile<Real>& tile, int64_t p) const {
    PairStats stats{};
    for (const int side : {kStudent, kTeacher}) {
      stats.max[side] = tile.stats.max[side][p];
      stats.sum_exp_others[side] = tile.stats.sum_exp_others[side][p];
    }
    const int num_sums = problem_.reads_mixture ? Mixture<Real>::kSums : Kl<Real>::kSums;
    for (int j = 0; j < num_sums; ++j) stats.sums[j] = tile.stats.sums[j][p];
    return stats;
  }

  const DivergenceProblem& problem_;
  DivergenceRules<Real> rules_;
};

}  // namespace

void divergence_rows(Runtime& runtime, const DivergenceProblem& problem) {
  if (problem.tokens.logits.dtype == DType::kFloat64) {
    return Divergence<double>(problem).run(runtime);
  }
  Divergence<float>(problem).run(runtime);
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {

void divergence(Runtime& runtime, const DivergenceProblem& problem) {
  if (problem.tokens.positions.count == 0) return;
  LK_SIMD_KERNEL(runtime.simd_target, divergence_rows)(runtime, problem);
}

}  // namespace logitkit::cpu
#endif
