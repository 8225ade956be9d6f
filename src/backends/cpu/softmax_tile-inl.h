// The softmax family's work for each position, done a tile at a time so that it vectorises.
#if defined(LOGITKIT_CPU_SOFTMAX_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_SOFTMAX_TILE_INL_H_
#undef LOGITKIT_CPU_SOFTMAX_TILE_INL_H_
#else
#define LOGITKIT_CPU_SOFTMAX_TILE_INL_H_
#endif

#include <type_traits>

#include "backends/cpu/schedule-inl.h"
#include "rules/softmax.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

using SoftmaxOffsets = Offsets<SoftmaxProblem::kOperands>;

// With the SoftmaxFactors of each position.
template <class Real>
struct SoftmaxTile : RowsTile<Real> {
  Real reference[kTilePositions];
  Real scale[kTilePositions];
  Real log_sum[kTilePositions];
  Real dot[kTilePositions];

  SoftmaxFactors<Real> factors(int64_t p) const {
    return {reference[p], scale[p], log_sum[p], dot[p]};
  }

  void set(int64_t p, const SoftmaxFactors<Real>& factors) {
    reference[p] = factors.reference;
    scale[p] = factors.scale;
    log_sum[p] = factors.log_sum;
    dot[p] = factors.dot;
  }
};

// The softmax family's side of a Schedule.
template <class Real>
struct SoftmaxJob : RowsJob {
  using Tile = SoftmaxTile<Real>;

  const SoftmaxProblem& problem;

  // Whether a row's dot is the sum of g times the powers, and not of g alone.
  bool weighs_upstream() const { return problem.kind == SoftmaxKind::kSoftmaxBackward; }

  Patch<const void> input(const Tile& tile, int64_t begin, int64_t count) const {
    return patch_of(tile, problem.input, SoftmaxProblem::kInput, begin, count);
  }
  Patch<const void> upstream(const Tile& tile, int64_t begin, int64_t count) const {
    return patch_of(tile, problem.upstream, SoftmaxProblem::kUpstream, begin, count);
  }
  Patch<void> out(const Tile& tile, int64_t begin, int64_t count) const {
    return patch_of(tile, problem.out, SoftmaxProblem::kOut, begin, count);
  }

  bool open(int64_t index, Tile& tile) const {
    tile.locate(problem.rows, index, tile_size);
    return true;
  }

  auto merger() const {
    return [weighs = weighs_upstream()](const TwoParts<double>& parts, double decay) {
      RowStats<double> merged = parts.merged(decay, /*gap_scale=*/0);
      merged.mass = parts.high.mass + parts.low.mass * (weighs ? decay : 1);
      return merged;
    };
  }

  // Also writes each row's result, if it has one of its own.
  void finish(int64_t /*index*/, Tile& tile) const {
    if (!find_usual_factors(tile)) find_unusual_factors(tile);
    if (problem.kind == SoftmaxKind::kLogSumExp) {
      for (int64_t p = 0, size = tile.size; p < size; ++p) tile.log_sum[p] += tile.reference[p];
      for (const Run& run : tile.runs()) {
        store_block(tile.log_sum + run.at, run.length, out(tile, 0, 1).column(run, 0));
      }
    } else if (!writes_elements) {
      for_each_position(tile, [&](int64_t p, const SoftmaxOffsets& at) {
        write_row_result(problem, at, tile.factors(p));
      });
    }
  }

 private:
  template <class Visitor>
  static void for_each_position(const Tile& tile, const Visitor& visit) {
    for (const Run& run : tile.runs()) {
      for (int64_t i = 0; i < run.length; ++i) {
        visit(run.at + i, tile.template offsets<SoftmaxProblem::kOperands>(run, i));
      }
    }
  }

  // SoftmaxProblem::factors for rows that have probabilities. Returns whether all do.
  bool find_usual_factors(Tile& tile) const {
    const int64_t size = tile.size;
    const bool weighs = weighs_upstream();
    int unusual = 0;
    for (int64_t p = 0; p < size; ++p) {
      const RowStats<Real> stats = tile.stats.at(p);
      const Real sum_exp_others = stats.others_or_nan();
      const Real scale = 1 / (1 + sum_exp_others);
      tile.set(p, {stats.max, scale, sum_exp_others, stats.mass * (weighs ? scale : 1)});
      unusual |= sum_exp_others != sum_exp_others ? 1 : 0;
    }
    if (problem.kind == SoftmaxKind::kLogSumExpBackward) {
      for (const Run& run : tile.runs()) {
        copy_to_buffer(upstream(tile, 0, 1).column(run, 0), run.length, tile.dot + run.at);
      }
    } else if (problem.kind == SoftmaxKind::kLogSoftmax || !writes_elements) {
      for (int64_t p = 0; p < size; p += kLanes<Real>) {
        store(log_one_plus(load(tile.log_sum + p)), tile.log_sum + p);
      }
    }
    return unusual == 0;
  }

  HWY_NOINLINE void find_unusual_factors(Tile& tile) const {
    for_each_position(tile, [&](int64_t p, const SoftmaxOffsets& at) {
      const RowStats<Real> stats = tile.stats.at(p);
      if (!std::isnan(stats.others_or_nan())) return;
      const bool infinite = must_look_for_nan(problem, stats) && !row_has_nan(problem, at, 0, 1);
      tile.set(p, softmax_factors(problem, at, stats, infinite));
    });
  }
};

// The table of SoftmaxKind, on vectors. `value` is x for kLogSoftmax and exp(x - reference) for the
// others, and `upstream()` loads g.
template <SoftmaxKind kKind, class V, class Upstream>
HWY_INLINE V softmax_element(V value, const Upstream& upstream, V reference, V scale, V log_sum,
                             V dot) {
  if constexpr (kKind == SoftmaxKind::kLogSoftmax) return (value - reference) - log_sum;
  const V p = value * scale;
  if constexpr (kKind == SoftmaxKind::kSoftmaxBackward) return p * (upstream() - dot);
  if constexpr (kKind == SoftmaxKind::kLogSoftmaxBackward) return upstream() - p * dot;
  return kKind == SoftmaxKind::kSoftmax ? p : p * dot;
}

// Calls `visit` with a kind that writes elements, as a constant.
template <class Visitor>
HWY_INLINE void visit_kind(SoftmaxKind kind, const Visitor& visit) {
  using Kind = SoftmaxKind;
  switch (kind) {
    case Kind::kSoftmax:
      return visit(std::integral_constant<Kind, Kind::kSoftmax>());
    case Kind::kLogSoftmax:
      return visit(std::integral_constant<Kind, Kind::kLogSoftmax>());
    case Kind::kSoftmaxBackward:
      return visit(std::integral_constant<Kind, Kind::kSoftmaxBackward>());
    case Kind::kLogSoftmaxBackward:
      return visit(std::integral_constant<Kind, Kind::kLogSoftmaxBackward>());
    default:
      return visit(std::integral_constant<Kind, Kind::kLogSumExpBackward>());
  }
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
