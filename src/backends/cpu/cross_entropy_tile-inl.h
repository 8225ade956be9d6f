// Cross-entropy's work for each position, done a tile of positions at a time so that it vectorises:
// reading targets before the rows are scanned, and turning row statistics into results afterwards.
#if defined(LOGITKIT_CPU_CROSS_ENTROPY_TILE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_CROSS_ENTROPY_TILE_INL_H_
#undef LOGITKIT_CPU_CROSS_ENTROPY_TILE_INL_H_
#else
#define LOGITKIT_CPU_CROSS_ENTROPY_TILE_INL_H_
#endif

#include <algorithm>
#include <array>

#include "backends/cpu/schedule-inl.h"
#include "rules/cross_entropy.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

using Problem = CrossEntropyProblem;

// In place of a class in LossTile::ids.
inline constexpr int64_t kIgnored = -1;
inline constexpr int64_t kBad = -2;
inline constexpr int64_t kSoft = -3;
inline constexpr int64_t kInAnotherSlice = -4;

template <class Real>
struct LossTile : RowsTile<Real> {
  // 1 if the position counts, 0 if it is ignored and NaN if its id is bad.
  Real counts[kTilePositions];
  Real target_weight[kTilePositions];
  Real target_capped_logit[kTilePositions];
  Real cap_derivative[kTilePositions];
  Real log_sum[kTilePositions];
  Real loss[kTilePositions];
  Real upstream[kTilePositions];
  Real exp_factor[kTilePositions];
  Real at_target[kTilePositions];
  int64_t ids[kTilePositions];

  HWY_INLINE PositionFacts<Real> facts(int64_t p) const {
    return {this->stats.at(p), log_sum[p], target_capped_logit[p], target_weight[p]};
  }
};

// Cross-entropy's side of a Schedule.
template <class Real>
struct LossJob : RowsJob {
  using Tile = LossTile<Real>;

  Problem problem;
  CrossEntropyRules<Real> rules;
  const Real* weights;  // Dense, from the logits' first class on, or null for all ones.
  double gradient_scale;
  LossTotals* totals;  // Of each tile.

  bool open(int64_t index, Tile& tile) const;
  void finish(int64_t index, Tile& tile) const;
  auto merger() const {
    return [gap_scale = double{rules.map.gap_scale}](const TwoParts<double>& parts, double decay) {
      return parts.merged(decay, gap_scale);
    };
  }
};

// The positions of a run, at class 0.
template <class Void>
Strip<Void> along_run(const Problem& problem, const AxisTensor<Void>& tensor, int operand,
                      const Run& run) {
  return {tensor.data, tensor.dtype, run.offsets[operand], problem.positions.inner_stride(operand)};
}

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

// Returns how many are bad.
template <class Id>
int64_t read_ids(const Id* HWY_RESTRICT from, int64_t stride, int64_t count, IdRange rule,
                 int64_t* HWY_RESTRICT ids) {
  int64_t bad = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto id = static_cast<int64_t>(from[i * stride]);
    const int64_t unless_ignored = in_range(rule, id) ? id : kBad;
    ids[i] = is_ignored(rule, id) ? kIgnored : unless_ignored;
    bad += ids[i] == kBad ? 1 : 0;
  }
  return bad;
}

template <class Real>
void report_first_bad_id(const Problem& problem, const LossTile<Real>& tile) {
  const int64_t position =
      tile.first + (std::find(tile.ids, tile.ids + tile.size, kBad) - tile.ids);
  const int64_t offset = problem.positions.offsets(position)[Problem::kTarget];
  problem.faults.report(position, load_integer(problem.target.data, problem.target.dtype, offset));
}

// Returns the tile's totals, but for the loss.
template <class Real>
LossTotals read_targets(const LossJob<Real>& job, LossTile<Real>& tile) {
  const Problem& problem = job.problem;
  const int64_t size = tile.size;
  if (problem.is_soft()) {
    std::fill_n(tile.ids, size, kSoft);
    std::fill_n(tile.counts, size, Real{1});
    std::fill_n(tile.target_weight, size, Real{0});
    return {};
  }

  int64_t bad = 0;
  visit_integer(problem.target.dtype, [&](auto type) HWY_ATTR {
    for (const Run& run : tile.runs()) {
      const InStrip from = along_run(problem, problem.target, Problem::kTarget, run);
      bad += read_ids(from.as<decltype(type)>(), from.stride, run.length, problem.ids,
                      tile.ids + run.at);
    }
  });
  if (bad > 0) report_first_bad_id(problem, tile);
  for (int64_t p = 0; p < size; ++p) {
    const auto state = static_cast<int32_t>(tile.ids[p] < 0 ? tile.ids[p] : 0);
    tile.target_weight[p] = state == 0 ? Real{1} : Real{0};
    tile.counts[p] = state == kBad ? not_a_number<Real>() : tile.target_weight[p];
  }
  if (job.weights != nullptr) {
    const Real* weights = job.weights - problem.slice.start;
    for (int64_t p = 0; p < size; ++p) {
      if (tile.ids[p] >= 0) tile.target_weight[p] = weights[tile.ids[p]];
    }
  }
  for (int64_t p = 0; p < size && problem.is_slice(); ++p) {
    const int64_t c = tile.ids[p] >= 0 ? tile.ids[p] - problem.slice.start : -1;
    tile.ids[p] = problem.holds_class(c) ? c : kInAnotherSlice;
  }
  return {0, sum_in_double(tile.target_weight, size), bad};
}

// Calls `visit(field, offset)` for each of the tile's statistics that a call saves.
template <class Real, class Visitor>
void for_each_saved(const Problem& problem, LossTile<Real>& tile, const Visitor& visit) {
  Real* const fields[kSliceStats] = {tile.stats.max, tile.stats.sum_exp_others, tile.stats.mass,
                                     tile.stats.gap, tile.target_capped_logit};
  for (int64_t i = 0; i < (problem.is_slice() ? kSliceStats : kCrossEntropyStats); ++i) {
    visit(fields[i], i * problem.positions.count + tile.first);
  }
}

template <class Real>
void load_saved_stats(const Problem& problem, LossTile<Real>& tile) {
  for_each_saved(problem, tile, [&](Real* field, int64_t offset) {
    std::copy_n(static_cast<const Real*>(problem.stats_in) + offset, tile.size, field);
  });
}

template <class Real>
void save_stats(const Problem& problem, LossTile<Real>& tile) {
  for_each_saved(problem, tile, [&](const Real* field, int64_t offset) {
    std::copy_n(field, tile.size, static_cast<Real*>(problem.stats_out) + offset);
  });
}

template <class Real>
void read_target_logits(const Problem& problem, LossTile<Real>& tile) {
  visit_float(problem.logits.dtype, [&](auto type) HWY_ATTR {
    const int64_t class_stride = problem.logits.stride;
    for (const Run& run : tile.runs()) {
      const InStrip rows = along_run(problem, problem.logits, Problem::kLogits, run);
      const auto* logits = rows.as<decltype(type)>();
      for (int64_t i = 0, length = run.length, p = run.at; i < length; ++i, ++p) {
        // Reading a stand-in for an ignored row spares a branch that would often be mispredicted.
        static constexpr decltype(type) kUnread{};
        const int64_t id = tile.ids[p];
        const auto* at = id >= 0 ? logits + (i * rows.stride + id * class_stride) : &kUnread;
        tile.target_capped_logit[p] = static_cast<Real>(widen(*at));
      }
    }
  });
}

template <class Real>
void read_target_capped_logits(const LossJob<Real>& job, LossTile<Real>& tile) {
  if (job.problem.is_soft()) {
    std::copy_n(tile.stats.max, tile.size, tile.target_capped_logit);
    return;
  }
  // A slice found its targets' logits among the saved statistics.
  if (!job.problem.is_slice()) read_target_logits(job.problem, tile);
  if (!job.rules.map.has_cap()) return;
  const Cap<Real> cap(job.rules.map);
  for (int64_t p = 0; p < tile.size; p += kLanes<Real>) {
    const auto capped = cap(load(tile.target_capped_logit + p));
    store(capped.key, tile.target_capped_logit + p);
    store(capped.derivative, tile.cap_derivative + p);
  }
}

// Returns the sum of the tile's losses if the call reduces them.
template <class Real>
double write_losses(const LossJob<Real>& job, LossTile<Real>& tile) {
  const CrossEntropyRules<Real> rules = job.rules;
  for (int64_t p = 0, size = tile.size; p < size; ++p) {
    tile.loss[p] = weighted(tile.counts[p], rules.loss(tile.facts(p)));
  }
  if (job.problem.reduces_loss()) return sum_in_double(tile.loss, tile.size);
  for (const Run& run : tile.runs()) {
    store_block(tile.loss + run.at, run.length,
                along_run(job.problem, job.problem.loss, Problem::kLoss, run));
  }
  return 0;
}

template <class Real>
void read_upstream(const LossJob<Real>& job, LossTile<Real>& tile) {
  const NumberSource& upstream = job.problem.upstream;
  const int64_t stride = job.problem.positions.inner_stride(Problem::kUpstream);
  for (const Run& run : tile.runs()) {
    Real* to = tile.upstream + run.at;
    const int64_t offset = run.offsets[Problem::kUpstream];
    if (stride == 0) {
      std::fill_n(to, run.length,
                  static_cast<Real>(load_number(upstream, offset) * job.gradient_scale));
      continue;
    }
    copy_to_buffer({upstream.data, upstream.dtype, offset, stride}, run.length, to);
    const auto scale = static_cast<Real>(job.gradient_scale);
    for (int64_t i = 0, length = run.length; i < length; ++i) to[i] *= scale;
  }
}

template <class Real>
void find_gradient_factors(const LossJob<Real>& job, LossTile<Real>& tile) {
  const CrossEntropyRules<Real> rules = job.rules;
  const int64_t size = tile.size;
  read_upstream(job, tile);
  const Exp2<Real> exp(rules.map.slope_log2);
  for (int64_t p = 0; p < size; p += kLanes<Real>) {
    store(exp(load(tile.target_capped_logit + p) - load(tile.stats.max + p)), tile.at_target + p);
  }
  for (int64_t p = 0; p < size; ++p) {
    const PositionGradient<Real> gradient =
        rules.gradient(tile.facts(p), tile.at_target[p], tile.upstream[p] * tile.counts[p]);
    tile.exp_factor[p] = gradient.exp_factor;
    tile.at_target[p] = gradient.at_target;
  }
  if (!rules.map.has_cap()) return;
  for (int64_t p = 0; p < size; ++p) tile.at_target[p] *= tile.cap_derivative[p];
}

// Once `tile.stats` covers whole rows: writes the results that each position has one of, and
// prepares the gradient. Returns what write_losses does.
template <class Real>
double finish_tile(const LossJob<Real>& job, LossTile<Real>& tile) {
  const Problem& problem = job.problem;
  const int64_t size = tile.size;
  if (problem.is_slice() && problem.stats_out != nullptr) {
    read_target_logits(problem, tile);
    save_stats(problem, tile);
    return 0;
  }
  for (int64_t p = 0; p < size; ++p)
    tile.stats.sum_exp_others[p] = tile.stats.at(p).others_or_nan();
  for (int64_t p = 0; p < size; p += kLanes<Real>) {
    store(log_one_plus(load(tile.stats.sum_exp_others + p)), tile.log_sum + p);
  }
  read_target_capped_logits(job, tile);
  if (problem.stats_out != nullptr) save_stats(problem, tile);
  if (problem.wants_grads()) find_gradient_factors(job, tile);
  return problem.loss.data != nullptr ? write_losses(job, tile) : 0;
}

template <class Real>
bool LossJob<Real>::open(int64_t index, Tile& tile) const {
  tile.locate(problem.positions, index, tile_size);
  totals[index] = read_targets(*this, tile);
  if (problem.stats_in != nullptr) load_saved_stats(problem, tile);
  return problem.stats_in == nullptr;
}

template <class Real>
void LossJob<Real>::finish(int64_t index, Tile& tile) const {
  totals[index].loss = finish_tile(*this, tile);
}

// What both kinds of scan do to one vector, be it of classes or of positions.
template <class Real>
class VectorRules {
 public:
  using V = Vec<Real>;

  // PositionGradient's inputs.
  struct Factors {
    V max;
    V exp_factor;
    V upstream;
  };

  HWY_INLINE explicit VectorRules(const CrossEntropyRules<Real>& rules)
      : kept_(splat(rules.kept)),
        uniform_(splat(rules.uniform)),
        gap_scale_(splat(rules.map.gap_scale)),
        exp_(rules.map.slope_log2),
        cap_(rules.map),
        has_cap_(rules.map.has_cap()) {}

  HWY_INLINE V spread_mass(V weight, V probability) const {
    return weight * hn::MulAdd(kept_, probability, uniform_);
  }

  HWY_INLINE V scaled(V max) const { return max * gap_scale_; }

  // gap + weighted(mass, scaled_gap(max, key)), where `scaled_max` is scaled(max).
  HWY_INLINE V add_gap(V gap, V mass, V scaled_max, V key) const {
    const V below_max = hn::NegMulAdd(key, gap_scale_, scaled_max);
    return hn::MulAdd(mass, hn::IfThenZeroElse(hn::Eq(mass, splat(Real{0})), below_max), gap);
  }

  // `power` is exp(key - max).
  static HWY_INLINE V gradient_from_power(V power, V mass, const Factors& at) {
    return hn::NegMulAdd(at.upstream, mass, at.exp_factor * power);
  }

  HWY_INLINE V gradient(V logit, V mass, const Factors& at) const {
    if (!has_cap_) return gradient_from_power(exp_(logit - at.max), mass, at);
    const auto capped = cap_(logit);
    return gradient_from_power(exp_(capped.key - at.max), mass, at) * capped.derivative;
  }

 private:
  V kept_;
  V uniform_;
  V gap_scale_;
  Exp2<Real> exp_;
  Cap<Real> cap_;
  bool has_cap_;
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
