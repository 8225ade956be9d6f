// RowStats with vectors across the positions of a panel.
#if defined(LOGITKIT_CPU_PANEL_STATS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_PANEL_STATS_INL_H_
#undef LOGITKIT_CPU_PANEL_STATS_INL_H_
#else
#define LOGITKIT_CPU_PANEL_STATS_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/row_stats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// RowStats of each position of a panel.
template <class Real>
struct PanelStats {
  alignas(kCacheLine) Real max[kTilePositions];
  Real sum_exp_others[kTilePositions];
  Real mass[kTilePositions];
  Real gap[kTilePositions];

  HWY_INLINE RowStats<Real> at(int64_t p) const {
    return {max[p], sum_exp_others[p], mass[p], gap[p]};
  }

  HWY_INLINE void set(int64_t p, const RowStats<Real>& stats) {
    max[p] = stats.max;
    sum_exp_others[p] = stats.sum_exp_others;
    mass[p] = stats.mass;
    gap[p] = stats.gap;
  }

  HWY_INLINE void clear_spread(int64_t size) {
    std::fill_n(mass, size, Real{0});
    std::fill_n(gap, size, Real{0});
  }
};

template <class V, class Real = hn::TFromV<V>>
HWY_INLINE V shift_ofs(V max) {
  return hn::IfThenZeroElse(hn::Eq(max, splat(-infinity<Real>())), max);
}

// Writes the keys of a panel of logits under a cap, and returns them.
template <class Real>
Real* cap_panel(const Real* logits, int64_t num_classes, int64_t num_positions,
                const LogitMap<Real>& map, Real* keys) {
  const Cap<Real> cap(map);
  for (int64_t line = 0; line < num_classes * kPanelPitch; line += kPanelPitch) {
    for (int64_t p = 0; p < num_positions; p += kLanes<Real>) {
      store(cap(load(logits + line + p)).key, keys + line + p);
    }
  }
  return keys;
}

// Puts each position's value at its class, in a panel of classes [begin, begin + count). Any other
// class goes to the spare line after them, which spares a branch.
template <class Real>
HWY_INLINE void place_targets(const int64_t* classes, const Real* values, int64_t num_positions,
                              int64_t begin, int64_t count, Real* panel) {
  for (int64_t p = 0; p < num_positions; ++p) {
    panel[std::min<uint64_t>(classes[p] - begin, count) * kPanelPitch + p] = values[p];
  }
}

// Where the panel after this one will be read from, in bytes.
struct NextPanel {
  const void* base = nullptr;
  int64_t position_stride = 0;
  int64_t class_stride = 0;

  // For two vectors of positions from `p` on.
  template <class Real>
  HWY_INLINE void ask_for(int64_t p, int64_t c) const {
    for (int64_t line = 0; line < int64_t{2 * kLanes<Real> * sizeof(Real)}; line += kCacheLine) {
      prefetch(base, p * position_stride + c * class_stride + line);
    }
  }
};

// For the next span of a patch's tile, or else the first span of the next tile.
template <int N>
NextPanel next_panel(const Patch<const void>& patch, const Layout<N>& layout, bool is_last_span,
                     int64_t lanes) {
  const InStrip& classes = patch.classes;
  const int64_t position = patch.tile.first + (is_last_span ? patch.tile.size : 0);
  if (position == layout.count || patch.tile.num_runs > 2) return {classes.data};
  const int64_t size = dtype_size(classes.dtype);
  const int64_t offset = layout.offsets(position)[patch.operand] +
                         (is_last_span ? 0 : classes.from(patch.num_classes).offset);
  // Short rows lie side by side, so there the classes share out the rows of two vectors.
  return {static_cast<const char*>(classes.data) + offset * size, patch.position_stride() * size,
          classes.stride * size * (classes.stride == 1 ? 2 * lanes : 1)};
}

// Sums exp(key - max) over `num_classes` of two vectors of positions from `p` on.
template <bool kCountTies, class Real, class Powers>
HWY_INLINE Pair<Real> sum_powers(const Real* keys, int64_t num_classes, int64_t p,
                                 Pair<Real> reference, const Exp2<Real>& exp, NextPanel next,
                                 Powers powers) {
  ExpSum<Real, kCountTies> first;
  ExpSum<Real, kCountTies> second;
  for (int64_t c = 0, at = p; c < num_classes;) {
    const Pair<Real> before{first.begin_group(), second.begin_group()};
    for (const int64_t end = std::min(c + kGroupTerms, num_classes); c < end;
         ++c, at += kPanelPitch) {
      next.ask_for<Real>(p, c);
      const auto x = load_pair(keys + at);
      const Pair<Real> power{first.add(x.first - reference.first, exp),
                             second.add(x.second - reference.second, exp)};
      if constexpr (std::is_pointer_v<Powers>) store_pair<false>(power, powers + at);
    }
    first.end_group(before.first);
    second.end_group(before.second);
  }
  const auto sum_exp_others = [](const ExpSum<Real, kCountTies>& total) HWY_ATTR {
    if constexpr (!kCountTies) return total.sum;
    return total.sum + hn::Max(total.tie_counts() - splat(Real{1}), splat(Real{0}));
  };
  return {sum_exp_others(first), sum_exp_others(second)};
}

// Fills in `max` and `sum_exp_others`, and the panel `powers` with exp(key - max). Like all panel
// loops it runs on to the end of the last vector.
template <class Real, class Powers = std::nullptr_t>
void panel_stats(const Real* keys, int64_t num_classes, int64_t num_positions,
                 const LogitMap<Real>& map, NextPanel next, PanelStats<Real>& stats,
                 Powers powers = kDiscard) {
  constexpr int64_t kN = kLanes<Real>;
  static_assert(kTilePositions % (4 * kN) == 0);
  // Four vectors at a time, since each maximum waits for the one before.
  for (int64_t p = 0; p < num_positions; p += 4 * kN) {
    auto low = load_pair(keys + p);
    auto high = load_pair(keys + p + 2 * kN);
    for (int64_t c = 1; c < num_classes; ++c) {
      const Real* row = keys + c * kPanelPitch + p;
      low = {hn::Max(low.first, load(row)), hn::Max(low.second, load(row + kN))};
      high = {hn::Max(high.first, load(row + 2 * kN)), hn::Max(high.second, load(row + 3 * kN))};
    }
    store_pair<false>(low, stats.max + p);
    store_pair<false>(high, stats.max + p + 2 * kN);
  }
  const Exp2<Real> exp(map.slope_log2);
  for (int64_t p = 0; p < num_positions; p += 2 * kN) {
    const auto max = load_pair(stats.max + p);
    const Pair<Real> reference{shift_ofs(max.first), shift_ofs(max.second)};
    store_pair<false>(sum_powers<true>(keys, num_classes, p, reference, exp, next, powers),
                      stats.sum_exp_others + p);
  }
}

// The same for a caller that needs neither the keys again nor their powers. Each position's maximum
// is sorted out of its keys, which spares its exponential and the count of ties.
template <class Real>
void consume_panel(Real* keys, int64_t num_classes, int64_t num_positions,
                   const LogitMap<Real>& map, NextPanel next, PanelStats<Real>& stats) {
  constexpr int64_t kN = kLanes<Real>;
  const int64_t others = num_classes - 1;
  for (int64_t p = 0; p < num_positions; p += 4 * kN) {
    Vec<Real> max[4];
    for (int j = 0; j < 4; ++j) max[j] = load(keys + others * kPanelPitch + p + j * kN);
    for (Real* line = keys + p; line < keys + others * kPanelPitch; line += kPanelPitch) {
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        // A NaN stays where it is.
        const Vec<Real> key = load(line + j * kN);
        store(at_most(key, max[j]), line + j * kN);
        max[j] = at_least(max[j], key);
      }
    }
    for (int j = 0; j < 4; ++j) store(max[j], stats.max + p + j * kN);
  }
  const Exp2<Real> exp(map.slope_log2);
  for (int64_t p = 0; p < num_positions; p += 2 * kN) {
    const auto max = load_pair(stats.max + p);
    const Pair<Real> reference{shift_ofs(max.first), shift_ofs(max.second)};
    next.ask_for<Real>(p, others);
    const auto sum_exp_others = sum_powers<false>(keys, others, p, reference, exp, next, kDiscard);
    // A maximum of +inf or NaN must make the sum NaN.
    const auto zero = splat(Real{0});
    store_pair<false>({hn::MulAdd(reference.first, zero, sum_exp_others.first),
                       hn::MulAdd(reference.second, zero, sum_exp_others.second)},
                      stats.sum_exp_others + p);
  }
}

// Sums the powers of panel_stats again in the order of consume_panel, so that `sum_exp_others` has
// its bits.
template <class Real>
void sum_as_if_consumed(const Real* keys, const Real* powers, int64_t num_classes,
                        int64_t num_positions, PanelStats<Real>& stats) {
  const int64_t others = num_classes - 1;
  const auto zero = splat(Real{0});
  for (int64_t p = 0; p < num_positions; p += kLanes<Real>) {
    auto max = load(keys + others * kPanelPitch + p);
    auto held = load(powers + others * kPanelPitch + p);
    auto total = zero;
    for (int64_t c = 0, at = p; c < others;) {
      auto group = zero;
      for (const int64_t end = std::min(c + kGroupTerms, others); c < end; ++c, at += kPanelPitch) {
        const auto key = load(keys + at);
        const auto power = load(powers + at);
        const auto rises = hn::Gt(key, max);
        group = group + hn::IfThenElse(rises, held, power);
        held = hn::IfThenElse(rises, power, held);
        max = at_least(max, key);
      }
      total = group + total;
    }
    store(hn::MulAdd(load(stats.sum_exp_others + p), zero, total),
          stats.sum_exp_others + p);  // NaN stays NaN.
  }
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
