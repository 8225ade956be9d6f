// Cross-entropy on the CPU, as an operator of the row reduction. rules/cross_entropy.h has the
// mathematics.
#include "rules/cross_entropy.h"

#include <array>
#include <cmath>
#include <numeric>

#include "backends/cpu/simd/dispatch.h"
#include "backends/cpu/simd/float_mode.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/cross_entropy.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/targets-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

using Problem = CrossEntropyProblem;

// The indices of the sums of the first pass, and of the factors of the second.
enum Sum { kMass, kGap };
enum Factor { kUpstream, kLogSum };

// Where a target puts mass beside the one class of a class target.
enum class Spread : uint8_t { kUniform, kWeighted, kSoft };

// The formulas for a target with a spread part: RowStats::mass and RowStats::gap, and the gradient.
// A soft target is the second input.
template <class Real, Spread kSpread>
struct SpreadTarget {
  static constexpr int kInputs = kSpread == Spread::kSoft ? 2 : 1;
  static constexpr int kLogitInputs = 1;
  static constexpr int kSums = 2;
  static constexpr bool kReadsOnlyExps = true;
  static constexpr bool kIsLogitsGradient = true;

  CrossEntropyRules<Real> rules;
  const Real* weights;

  // spread_mass_of, for vectors.
  template <class At>
  HWY_INLINE Vec<Real> mass(const At& at) const {
    const Vec<Real> uniform = splat(rules.uniform);
    if constexpr (kSpread == Spread::kUniform) return uniform;
    if constexpr (kSpread == Spread::kWeighted) return uniform * at.of_class(weights);
    const Vec<Real> unweighted = hn::MulAdd(splat(rules.kept), at.input[kInputs - 1], uniform);
    return weights != nullptr ? unweighted * at.of_class(weights) : unweighted;
  }

  template <class At>
  HWY_INLINE void accumulate(const At& at, Vec<Real>* sums) const {
    const Vec<Real> scale = splat(rules.map.gap_scale);
    const Vec<Real> gap = hn::NegMulAdd(at.input[0], scale, at.max[0] * scale);
    const Vec<Real> own = mass(at);
    sums[kMass] = sums[kMass] + own;
    // A class without mass adds nothing, even if its logit is -inf.
    sums[kGap] = kSpread == Spread::kUniform ? hn::MulAdd(gap, own, sums[kGap])
                                             : mul_add_unless_zero(own, gap, own, sums[kGap]);
  }

  static void rescale(const Rise* rises, double* sums) {
    sums[kGap] += weighted(sums[kMass], rises[0].scaled_gap);
  }

  template <class At>
  HWY_INLINE Vec<Real> operator()(const At& at) const {
    return hn::NegMulAdd(at.factor[kUpstream], mass(at), at.exp[0]);
  }
};

// soft_target_gradient, for vectors.
template <class Real>
struct TargetGradient {
  static constexpr int kInputs = 1;
  static constexpr int kLogitInputs = 1;
  static constexpr bool kReadsOnlyExps = false;
  static constexpr bool kIsLogitsGradient = false;

  CrossEntropyRules<Real> rules;
  const Real* weights;

  template <class At>
  HWY_INLINE Vec<Real> operator()(const At& at) const {
    Vec<Real> factor = at.factor[kUpstream] * splat(rules.target_grad_factor);
    if (weights != nullptr) factor = factor * at.of_class(weights);
    const Vec<Real> scale = splat(rules.map.gap_scale);
    const Vec<Real> gap = hn::NegMulAdd(at.input[0], scale, at.max[0] * scale);
    const Vec<Real> weighted_gap = mul_add_unless_zero(factor, gap, factor, splat(Real{0}));
    return hn::MulAdd(splat(rules.map.gap_slope), weighted_gap, factor * at.factor[kLogSum]);
  }
};

template <class Real>
double sum_in_double(const Real* values, int64_t count) {
  constexpr int64_t kChains = 16;  // Independent, so that they fill vectors and hide latency.
  std::array<double, kChains> sums{};
  int64_t i = 0;
  for (; i + kChains <= count; i += kChains) {
    for (int64_t j = 0; j < kChains; ++j) sums[j] += values[i + j];
  }
  double total = 0;
  for (; i < count; ++i) total += values[i];
  for (int64_t j = 0; j < kChains / 2 && count >= kChains; ++j) {
    total += sums[j] + sums[j + kChains / 2];
  }
  return total;
}

// The work for each position. It is done a tile at a time, so that it vectorises.
template <class Real>
class Loss final : public RowOperator<Real> {
 public:
  // `problem` asks for at most one of the two gradients, and with the target's for nothing else.
  Loss(Runtime& runtime, const Problem& problem)
      : runtime_(runtime), problem_(problem), rules_(CrossEntropyRules<Real>::of(problem)) {
    describe_logits(problem, *this);
    if (problem.is_soft()) this->inputs[1] = {problem.target, Problem::kTarget};
    if (problem.target_grad.data != nullptr) {
      this->output = {problem.target_grad, Problem::kTargetGrad};
    }
    if (const auto& weight = problem.weight; weight.data != nullptr) {
      weights_ = load_block({weight.data, weight.dtype, 0, weight.stride}, problem.vocab_size(),
                            runtime.workspace.take<Real>(problem.vocab_size()));
    }
    totals_ = runtime.workspace.take<LossTotals>(this->num_tiles());
  }

  LossTotals run() {
    const LossTotals tallied = problem_.needs_tally() ? tally() : LossTotals{};
    writes_ = problem_.wants_grads() && !(tallied.bad_ids > 0 && problem_.guards_logits());
    if (writes_) gradient_scale_ = gradient_scale(problem_, tallied.weight);

    const Real* weights = weights_ != nullptr ? weights_ + problem_.slice.start : nullptr;
    if (problem_.target_grad.data != nullptr) {
      reduce(NoSums(), TargetGradient<Real>{rules_, weights});
    } else if (!problem_.has_spread()) {
      reduce(NoSums(), ScaledExps());
    } else if (problem_.is_soft()) {
      reduce_spread<Spread::kSoft>(weights);
    } else if (weights != nullptr) {
      reduce_spread<Spread::kWeighted>(weights);
    } else {
      reduce_spread<Spread::kUniform>(weights);
    }
    return std::accumulate(totals_, totals_ + this->num_tiles(), LossTotals{});
  }

  void open(RowTile<Real>& tile) const override {
    tile.locate(problem_.positions, tile.index, this->tile_size());
    totals_[tile.index] = {};
    if (problem_.is_soft()) {
      std::fill_n(tile.active, tile.size, Real{1});
    } else {
      totals_[tile.index].bad_ids = read_targets(problem_, tile);
    }
  }

  void finish(RowTile<Real>& tile) const override {
    const int64_t size = tile.size;
    TileStats<Real>& stats = tile.stats;
    Positions at;
    if (!problem_.has_spread() || problem_.target_grad.data != nullptr) {
      for (Real* sum : stats.sums) std::fill_n(sum, size, Real{0});
    }
    if (problem_.stats_in != nullptr) {
      for_each_saved(tile, at, [&](Real* field, int64_t offset) {
        std::copy_n(static_cast<const Real*>(problem_.stats_in) + offset, size, field);
      });
    }
    read_target_logits(tile, at);
    if (problem_.is_slice() && problem_.stats_out != nullptr) return save_stats(tile, at);
    if (rules_.map.has_cap() && !problem_.is_soft()) {
      apply_cap(rules_.map, size, +at.target_logit, +at.cap_derivative);
    }
    find_log_sums(problem_, tile, +at.log_sum);
    if (problem_.stats_out != nullptr) save_stats(tile, at);
    totals_[tile.index].weight = read_target_weights(tile, at.target_weight);
    if (problem_.loss.data != nullptr) write_losses(tile, at);
    if (writes_) find_gradient_factors(tile, at);
  }

 private:
  // Up to this many classes, selecting a target's logit from a panel beats loading it.
  static constexpr int64_t kMostSelectedClasses = 4;

  // What PositionFacts holds beside the statistics, for each position of a tile.
  struct Positions {
    alignas(kCacheLine) Real target_logit[kTilePositions];
    Real cap_derivative[kTilePositions];
    Real target_weight[kTilePositions];
    Real log_sum[kTilePositions];

    HWY_INLINE PositionFacts<Real> facts(const TileStats<Real>& stats, int64_t p) const {
      return {
          {stats.max[0][p], stats.sum_exp_others[0][p], stats.sums[kMass][p], stats.sums[kGap][p]},
          log_sum[p],
          target_logit[p],
          target_weight[p]};
    }
  };

  template <class Sums, class Formula>
  void reduce(const Sums& sums, const Formula& formula) const {
    reduce_rows(runtime_, *this, sums, problem_.stats_in == nullptr, formula, writes_);
  }

  template <Spread kSpread>
  void reduce_spread(const Real* weights) const {
    const SpreadTarget<Real, kSpread> formulas{rules_, weights};
    reduce(formulas, formulas);
  }

  // The pass over the targets alone that Problem::needs_tally asks for.
  LossTotals tally() const {
    const int64_t num_tiles = ceil_div(this->num_positions, kTilePositions);
    const Workspace::Scope scope(runtime_.workspace);
    auto* totals = runtime_.workspace.take<LossTotals>(num_tiles);
    auto* tiles = runtime_.workspace.take<RowTile<Real>>(
        runtime_.executor.workers(num_tiles, kTilePositions));
    runtime_.executor.for_each(
        num_tiles, kTilePositions, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
          const FlushToZero flush;
          RowTile<Real>& tile = tiles[worker];
          for (int64_t t = begin; t < end; ++t) {
            tile.locate(problem_.positions, t, kTilePositions);
            const int64_t bad_ids = read_targets(problem_, tile);
            totals[t] = {0, read_target_weights(tile, tile.at_target), bad_ids};
          }
        });
    return std::accumulate(totals, totals + num_tiles, LossTotals{});
  }

  // The class weight of each counted target, and 0 elsewhere. Returns their sum.
  double read_target_weights(const RowTile<Real>& tile, Real* HWY_RESTRICT weights) const {
    const int64_t size = tile.size;
    if (problem_.is_soft()) {
      std::fill_n(weights, size, Real{0});
      return 0;
    }
    if (weights_ != nullptr) {
      for (int64_t p = 0; p < size; ++p)
        weights[p] = tile.target[p] >= 0 ? weights_[tile.target[p]] : 0;
      return sum_in_double(weights, size);
    }
    int counted = 0;
    for (int64_t p = 0; p < size; ++p) {
      weights[p] = tile.active[p] == 1 ? 1 : 0;
      counted += tile.active[p] == 1 ? 1 : 0;
    }
    return counted;
  }

  void read_target_logits(const RowTile<Real>& tile, Positions& at) const {
    const int64_t size = tile.size;
    if (problem_.is_soft()) {
      std::copy_n(tile.stats.max[0], size, at.target_logit);
    } else if (problem_.is_slice() && problem_.stats_in != nullptr) {
      return;  // They were among the saved statistics.
    } else if (tile.panel == nullptr || problem_.is_slice() || rules_.map.has_cap()) {
      load_target_logits(problem_, tile, +at.target_logit);
    } else if (this->num_classes > kMostSelectedClasses) {
      for (int64_t p = 0; p < size; ++p) {
        at.target_logit[p] = tile.panel[std::max<int64_t>(tile.target[p], 0) * kPanelPitch + p];
      }
    } else {
      for (int64_t p = 0; p < size; ++p) {
        at.target_logit[p] = static_cast<Real>(static_cast<int32_t>(tile.target[p]));
      }
      for (int64_t p = 0; p < size; p += kLanes<Real>) {
        Vec<Real> classes_left = load(at.target_logit + p);
        Vec<Real> logit = load(tile.panel + p);
        for (int64_t c = 1; c < this->num_classes; ++c) {
          classes_left = classes_left - splat(Real{1});
          logit = hn::IfThenElse(hn::Eq(classes_left, splat(Real{0})),
                                 load(tile.panel + c * kPanelPitch + p), logit);
        }
        store(logit, at.target_logit + p);
      }
    }
  }

  // Calls `visit(field, offset)` for each of the tile's statistics that a call saves.
  template <class Visitor>
  void for_each_saved(RowTile<Real>& tile, Positions& at, const Visitor& visit) const {
    TileStats<Real>& stats = tile.stats;
    Real* const fields[kSliceStats] = {stats.max[0], stats.sum_exp_others[0], stats.sums[kMass],
                                       stats.sums[kGap], at.target_logit};
    for (int64_t i = 0; i < (problem_.is_slice() ? kSliceStats : kCrossEntropyStats); ++i) {
      visit(fields[i], i * this->num_positions + tile.first);
    }
  }

  void save_stats(RowTile<Real>& tile, Positions& at) const {
    for_each_saved(tile, at, [&](const Real* field, int64_t offset) {
      std::copy_n(field, tile.size, static_cast<Real*>(problem_.stats_out) + offset);
    });
  }

  void write_losses(const RowTile<Real>& tile, const Positions& at) const {
    const CrossEntropyRules<Real> rules = rules_;
    alignas(kCacheLine) Real losses[kTilePositions];
    for (int64_t p = 0, size = tile.size; p < size; ++p) {
      losses[p] = weighted(tile.active[p], position_loss<Real>(rules, at.facts(tile.stats, p)));
    }
    if (problem_.reduces_loss()) {
      totals_[tile.index].loss = sum_in_double(+losses, tile.size);
      return;
    }
    for (const Run& run : tile.runs()) {
      store_block(losses + run.at, run.length, along_run(tile, problem_.loss, Problem::kLoss, run));
    }
  }

  void find_gradient_factors(RowTile<Real>& tile, const Positions& at) const {
    const CrossEntropyRules<Real> rules = rules_;
    const int64_t size = tile.size;
    Real* upstream = tile.factors[kUpstream];
    read_upstream(problem_, gradient_scale_, tile, upstream);
    if (problem_.target_grad.data != nullptr) {
      std::copy_n(at.log_sum, size, tile.factors[kLogSum]);
      return;
    }
    const Exp2<Real> exp(rules.map.slope_log2);
    for (int64_t p = 0; p < size; p += kLanes<Real>) {
      store(exp(load(at.target_logit + p) - load(tile.stats.max[0] + p)), tile.at_target + p);
    }
    for (int64_t p = 0; p < size; ++p) {
      const auto [exp_factor, at_target] =
          position_gradient(rules, at.facts(tile.stats, p), tile.at_target[p], upstream[p]);
      set_gradient(tile, p, exp_factor, at_target);
    }
    if (!rules.map.has_cap() || problem_.is_soft()) return;
    for (int64_t p = 0; p < size; ++p) tile.at_target[p] *= at.cap_derivative[p];
  }

  Runtime& runtime_;
  const Problem& problem_;
  CrossEntropyRules<Real> rules_;
  const Real* weights_ = nullptr;  // Dense, for the whole vocabulary, or null for all ones.
  LossTotals* totals_;             // Of each tile.
  bool writes_ = false;
  double gradient_scale_ = 0;
};

}  // namespace

LossTotals cross_entropy_totals(Runtime& runtime, const Problem& problem) {
  return problem.logits.dtype == DType::kFloat64 ? Loss<double>(runtime, problem).run()
                                                 : Loss<float>(runtime, problem).run();
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {

void cross_entropy(Runtime& runtime, const CrossEntropyProblem& problem) {
  const auto run = LK_SIMD_KERNEL(runtime.simd_target, cross_entropy_totals);
  LossTotals totals{};
  if (problem.positions.count > 0 && problem.target_grad.data != nullptr &&
      problem.grad.data != nullptr) {
    // The target's gradient comes first, because the other may overwrite the logits.
    CrossEntropyProblem first = problem;
    CrossEntropyProblem second = problem;
    first.grad = second.target_grad = {};
    run(runtime, first);
    totals = run(runtime, second);
  } else if (problem.positions.count > 0) {
    totals = run(runtime, problem);
  }
  if (problem.reduces_loss()) {
    store_float(problem.loss.data, problem.loss.dtype, 0,
                reduced_loss(problem, totals.loss, totals.weight));
  }
}

}  // namespace logitkit::cpu
#endif
