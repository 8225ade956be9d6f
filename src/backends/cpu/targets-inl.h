// Reads the class targets of a tile, for the loss and for log-probabilities.
#if defined(LOGITKIT_CPU_TARGETS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_TARGETS_INL_H_
#undef LOGITKIT_CPU_TARGETS_INL_H_
#else
#define LOGITKIT_CPU_TARGETS_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/rows/loops-inl.h"
#include "problems/cross_entropy.h"
#include "rules/ids.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// In place of a class in RowTile::target.
inline constexpr int64_t kIgnored = -1;
inline constexpr int64_t kBad = -2;

// A run's positions in a tensor that has one element for each.
template <class Void>
Strip<Void> along_run(const TilePositions& tile, const AxisTensor<Void>& tensor, int operand,
                      const Run& run) {
  return patch_of(tile, tensor, operand).column(run, 0);
}

// Returns how many of the ids are bad.
template <class Id, class Real>
int64_t read_ids(const Id* HWY_RESTRICT from, int64_t stride, int64_t count, IdRange range,
                 int64_t* HWY_RESTRICT ids, Real* HWY_RESTRICT active) {
  int64_t bad = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto id = static_cast<int64_t>(from[i * stride]);
    const int64_t unless_ignored = in_range(range, id) ? id : kBad;
    ids[i] = is_ignored(range, id) ? kIgnored : unless_ignored;
    bad += ids[i] == kBad ? 1 : 0;
  }
  for (int64_t i = 0; i < count; ++i) active[i] = static_cast<Real>(ids[i] >= 0 ? 1 : 0);
  return bad;
}

// Sets `tile.target`, and `tile.active` to 1 at a counted position, 0 at an ignored one and NaN at
// a bad id. Reports the first bad id, and returns how many there are.
template <class Real>
int64_t read_targets(const CrossEntropyProblem& problem, RowTile<Real>& tile) {
  constexpr int kOperand = CrossEntropyProblem::kTarget;
  const AxisTensor<const void>& ids = problem.target;
  int64_t bad = 0;
  visit_integer(ids.dtype, [&](auto type) HWY_ATTR {
    for (const Run& run : tile.runs()) {
      const InStrip from = along_run(tile, ids, kOperand, run);
      bad += read_ids(from.as<decltype(type)>(), from.stride, run.length, problem.ids,
                      tile.target + run.at, tile.active + run.at);
    }
  });
  if (bad == 0) return 0;
  const int64_t first = std::find(tile.target, tile.target + tile.size, kBad) - tile.target;
  for (int64_t p = first; p < tile.size; ++p) {
    if (tile.target[p] == kBad) tile.active[p] = not_a_number<Real>();
  }
  const int64_t offset = offset_of(problem.positions, kOperand, tile.first + first);
  problem.faults.report(tile.first + first, load_integer(ids.data, ids.dtype, offset));
  return bad;
}

// The logit of each position's target, before any cap, or 0 if the row does not hold the target.
template <class Real>
void load_target_logits(const CrossEntropyProblem& problem, const RowTile<Real>& tile,
                        Real* HWY_RESTRICT logits) {
  const int64_t first_class = problem.slice.start;
  const auto num_classes = static_cast<uint64_t>(problem.num_classes);
  const int64_t class_stride = problem.logits.stride;
  visit_stored_as<Real>(problem.logits.dtype, [&](auto type) HWY_ATTR {
    // Reading this in place of a row saves a branch that would often be mispredicted.
    static constexpr decltype(type) kZero{};
    for (const Run& run : tile.runs()) {
      const InStrip rows = along_run(tile, problem.logits, CrossEntropyProblem::kLogits, run);
      const auto* row = rows.as<decltype(type)>();
      for (int64_t i = 0, length = run.length, p = run.at; i < length; ++i, ++p) {
        const int64_t c = tile.target[p] - first_class;
        const bool holds = static_cast<uint64_t>(c) < num_classes;
        logits[p] = widen(*(holds ? row + (i * rows.stride + c * class_stride) : &kZero));
      }
    }
  });
}

// to[i] = scale * the number at offset + i * stride.
template <class Real>
void read_numbers(const NumberSource& source, int64_t offset, int64_t stride, int64_t count,
                  double scale, Real* to) {
  if (stride == 0) {
    std::fill_n(to, count, static_cast<Real>(load_number(source, offset) * scale));
    return;
  }
  copy_to_buffer({source.data, source.dtype, offset, stride}, count, to);
  for (int64_t i = 0; i < count; ++i) to[i] *= static_cast<Real>(scale);
}

// Each position's upstream gradient, times `scale`.
template <class Real>
void read_upstream(const CrossEntropyProblem& problem, double scale, const TilePositions& tile,
                   Real* to) {
  constexpr int kOperand = CrossEntropyProblem::kUpstream;
  for (const Run& run : tile.runs()) {
    read_numbers(problem.upstream, run.offsets[kOperand], tile.strides[kOperand], run.length, scale,
                 to + run.at);
  }
}

// Replaces each sum_exp_others by RowStats::others_or_nan, and writes its log1p to `log_sums`.
// Memory would idle meanwhile, so it also prefetches the next tile's ids.
template <class Real>
void find_log_sums(const CrossEntropyProblem& problem, RowTile<Real>& tile,
                   Real* HWY_RESTRICT log_sums) {
  const Run& last = tile.runs().back();
  const InStrip ids =
      along_run(tile, problem.target, CrossEntropyProblem::kTarget, last).from(last.length);
  const int64_t id_size = problem.is_soft() ? 0 : dtype_size(ids.dtype);
  const Real* HWY_RESTRICT max = tile.stats.max[0];
  Real* HWY_RESTRICT others = tile.stats.sum_exp_others[0];
  for (int64_t p = 0, size = tile.size; p < size; p += kLanes<Real>) {
    for (int64_t i = 0; i < kLanes<Real>; i += 8)
      prefetch(ids.data, (ids.offset + p + i) * id_size);
    const auto has_max = hn::Gt(load(max + p), splat(-infinity<Real>()));
    const auto sum = hn::IfThenElse(has_max, load(others + p), splat(not_a_number<Real>()));
    store(sum, others + p);
    store(log_one_plus(sum), log_sums + p);
  }
}

// A row without probabilities has a NaN factor, and its whole gradient is then filled with NaN.
template <class Real>
HWY_INLINE void set_gradient(RowTile<Real>& tile, int64_t p, Real exp_scale, Real at_target) {
  tile.exp_scale[0][p] = exp_scale;
  const Real given = tile.active[p];
  const Real active = ((given == 1) & (exp_scale != exp_scale)) ? not_a_number<Real>() : given;
  tile.active[p] = active;
  tile.at_target[p] = active == 1 ? at_target : active;
}

// The part of a RowOperator that the loss and log-probabilities share.
template <class Real>
void describe_logits(const CrossEntropyProblem& problem, RowOperator<Real>& op) {
  op.num_positions = problem.positions.count;
  op.num_classes = problem.num_classes;
  op.classes_are_inner = problem.classes_are_inner;
  op.inputs[0] = {problem.logits, CrossEntropyProblem::kLogits};
  op.maps[0] = LogitMap<Real>::of(problem.logit_scale, problem.softcap);
  op.output = {problem.grad, CrossEntropyProblem::kGrad};
  op.has_targets = !problem.is_soft();
  op.first_target = problem.slice.start;
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
