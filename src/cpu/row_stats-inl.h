// RowStats on vectors: along one dense row, or across the positions of a panel.
#if defined(LOGITKIT_CPU_ROW_STATS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_ROW_STATS_INL_H_
#undef LOGITKIT_CPU_ROW_STATS_INL_H_
#else
#define LOGITKIT_CPU_ROW_STATS_INL_H_
#endif

#include <algorithm>
#include <cmath>

#include "cpu/elementary-inl.h"
#include "cpu/panel-inl.h"
#include "math/row_stats.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// Cuts a range into pieces of a fixed size. A remainder too short for the vector loops joins the
// piece before it.
class Pieces {
 public:
  Pieces(int64_t total, int64_t size)
      : total_(total),
        size_(size),
        count_(std::max<int64_t>(1, (total - kShortestRow) / size + 1)) {}

  static constexpr int64_t longest(int64_t size) { return size + kShortestRow; }

  int64_t count() const { return count_; }
  int64_t begin(int64_t piece) const { return piece * size_; }
  int64_t length(int64_t piece) const { return piece + 1 < count_ ? size_ : total_ - begin(piece); }

 private:
  int64_t total_;
  int64_t size_;
  int64_t count_;
};

// A block is read twice, for its maximum and then for its sum, so it must stay in the L1 cache.
inline constexpr int64_t kBlock = 1024;
inline constexpr int64_t kLongestBlock = Pieces::longest(kBlock);

// The lanes of a row's last vector, loaded so that it ends with the row, that are not repeats.
template <class Real>
HWY_INLINE auto last_lanes(int64_t remainder) {
  return hn::Not(hn::FirstN(Tag<Real>(), static_cast<size_t>(kLanes<Real> - remainder)));
}

// Halves order as sign and magnitude, so integer operations find their maximum with no conversion.
template <class T>
HWY_INLINE float largest_half(const T* keys, int64_t count) {
  constexpr int64_t kN = kLanes<int16_t>;
  const auto* bits = reinterpret_cast<const int16_t*>(keys);
  auto high = hn::LoadU(Tag<int16_t>(), bits + count - kN);
  auto low = high;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count - kN; i += kN) {
    const auto v = hn::LoadU(Tag<int16_t>(), bits + i);
    high = hn::Max(high, v);
    low = hn::Min(low, v);
  }
  // Among negative numbers alone, the largest has the lowest bits.
  const int16_t top = max_of_lanes(high);
  return widen(T{static_cast<uint16_t>(top >= 0 ? top : ~max_of_lanes(hn::Not(low)))});
}

// Unspecified if an element is NaN. `count` is at least kShortestRow.
template <class T>
HWY_INLINE RealOf<T> block_max(const T* keys, int64_t count) {
  if constexpr (sizeof(T) == 2) {
    return largest_half(keys, count);
  } else {
    constexpr int64_t kN = kLanes<T>;
    auto a = load(keys + count - kN);
    auto b = a;
    int64_t i = 0;
    for (; i + 4 * kN <= count; i += 4 * kN) {
      a = hn::Max(a, hn::Max(load(keys + i), load(keys + i + kN)));
      b = hn::Max(b, hn::Max(load(keys + i + 2 * kN), load(keys + i + 3 * kN)));
    }
    for (; i + kN <= count; i += kN) a = hn::Max(a, load(keys + i));
    return max_of_lanes(hn::Max(a, b));
  }
}

// Sums exp(key - max) in each lane. With kCountTies, keys equal to the maximum are counted apart,
// so that their ones do not round the small terms away.
template <class Real, bool kCountTies>
struct ExpSum {
  using Count = hwy::MakeSigned<Real>;

  Vec<Real> sum;
  Vec<Count> ties;

  // Written out because GCC compiles an implicit constructor without the target's instructions.
  HWY_INLINE ExpSum() : sum(splat(Real{0})), ties(splat(Count{0})) {}

  // Returns the exponential, which costs nothing if it is not used.
  HWY_INLINE Vec<Real> add(Vec<Real> below_max, const Exp2<Real>& exp) {
    const auto power = exp.factors(below_max);
    auto counted = power.whole_power;
    if constexpr (kCountTies) {
      // As integers, to spare the units that multiply. The maximum less itself is never -0.
      const auto tie = hn::Eq(lanes_as<Count>(below_max), splat(Count{0}));
      counted = lanes_as<Real>(hn::IfThenZeroElse(tie, lanes_as<Count>(counted)));
      ties = ties - hn::VecFromMask(Tag<Count>(), tie);
    }
    sum = hn::MulAdd(power.fraction_power, counted, sum);
    return power.fraction_power * power.whole_power;
  }

  // Terms added between the two are summed on their own first. A running sum rounds away each term
  // below half its last place, and a thousand such terms matter.
  HWY_INLINE Vec<Real> begin_group() {
    const Vec<Real> before = sum;
    sum = splat(Real{0});
    return before;
  }
  HWY_INLINE void end_group(Vec<Real> before) { sum = sum + before; }

  HWY_INLINE Vec<Real> tie_counts() const {
    const auto rounder = splat(kRounder<Real>);
    return lanes_as<Real>(lanes_as<Count>(rounder) + ties) - rounder;
  }
};

// With groups of this many, no lane adds more than 32 terms or groups in a row.
inline constexpr int64_t kGroupTerms = 32;

// In place of an array for the exponentials, when the caller does not want them.
inline constexpr std::nullptr_t kDiscard = nullptr;

struct NoChore {
  HWY_INLINE void operator()() const {}
};

// The block's sum of exp(key - max), less 1 if it holds the maximum. Each term goes to `powers`.
// `chore()` is called for every four vectors.
template <bool kHoldsMax, class T, class Real = RealOf<T>, class Powers = std::nullptr_t,
          class Chore = NoChore>
HWY_INLINE Real block_rest(const T* keys, int64_t count, Real max, const Exp2<Real> exp,
                           Prefetcher& ahead, Powers powers = kDiscard, Chore&& chore = {}) {
  constexpr int64_t kN = kLanes<Real>;
  constexpr bool kKeeps = std::is_pointer_v<Powers>;
  const auto reference = splat(max);
  const auto keep = [&](Vec<Real> power, int64_t i) HWY_ATTR {
    if constexpr (kKeeps) store(power, powers + i);
  };
  ExpSum<Real, kHoldsMax> total;
  if (const int64_t remainder = count % kN; remainder != 0) {
    // First, because what it keeps for the lanes that repeat is wrong and must be overwritten.
    const auto last = load(keys + count - kN) - reference;
    const auto fresh = hn::IfThenElse(last_lanes<Real>(remainder), last, splat(-infinity<Real>()));
    keep(total.add(fresh, exp), count - kN);
  }
  Prefetcher local = ahead;
  int64_t i = 0;
  constexpr int64_t kGroup = std::max(4 * kN, kGroupTerms);
  for (; i + kGroup <= count; i += kGroup) {
    local.advance<kGroup * sizeof(T)>();
    const auto before = total.begin_group();
    for (int64_t four = i; four < i + kGroup; four += 4 * kN) {
      chore();
#pragma GCC unroll 4
      for (int64_t j = 0; j < 4 * kN; j += kN) {
        keep(total.add(load(keys + four + j) - reference, exp), four + j);
      }
    }
    total.end_group(before);
  }
  const auto before = total.begin_group();
  for (; i + kN <= count; i += kN) {
    local.advance<kN * sizeof(T)>();
    keep(total.add(load(keys + i) - reference, exp), i);
  }
  total.end_group(before);
  ahead = local;
  const Real sum = sum_of_lanes(total.sum);
  return kHoldsMax ? sum + static_cast<Real>(sum_of_lanes(total.ties) - 1) : sum;
}

// Gathers a row's statistics block by block, in double so that no width loses accuracy.
template <class Real>
class RowScanner {
 public:
  HWY_INLINE explicit RowScanner(const LogitMap<Real>& map)
      : exp_(map.slope_log2), slope_(map.slope) {}

  // `count` is at least kShortestRow. `powers` receives exp(key - reference()) for each key.
  template <class T, class Powers = std::nullptr_t, class Chore = NoChore>
  HWY_INLINE void add_block(const T* keys, int64_t count, Prefetcher& ahead,
                            Powers powers = kDiscard, Chore&& chore = {}) {
    const Real max = block_max(keys, count);
    if (max > stats_.max) {
      // Nothing but NaN or a spread target can be behind a maximum of -inf.
      const bool first = stats_.max == -infinity<double>() && stats_.mass == 0;
      if (!first) stats_ = seen_from<double>(max, stats_, slope_);
      stats_.max = max;
      stats_.rest += block_rest<true>(keys, count, max, exp_, ahead, powers, chore);
    } else {
      stats_.rest += block_rest<false>(keys, count, reference(), exp_, ahead, powers, chore);
    }
  }

  // The spread target's sums over the last block, taken against `reference`.
  HWY_INLINE void add_spread(Real mass, Real gap) {
    stats_.mass += mass;
    stats_.gap += gap;
  }

  HWY_INLINE Real reference() const { return reference_key(static_cast<Real>(stats_.max)); }
  HWY_INLINE RowStats<Real> stats() const { return stats_.as<Real>(); }

 private:
  Exp2<Real> exp_;
  double slope_;
  RowStats<double> stats_ = RowStats<double>::empty();
};

// RowStats of each position of a panel.
template <class Real>
struct PanelStats {
  alignas(kCacheLine) Real max[kPanelPositions];
  Real rest[kPanelPositions];
  Real mass[kPanelPositions];
  Real gap[kPanelPositions];

  HWY_INLINE RowStats<Real> at(int64_t p) const { return {max[p], rest[p], mass[p], gap[p]}; }

  HWY_INLINE void set(int64_t p, const RowStats<Real>& stats) {
    max[p] = stats.max;
    rest[p] = stats.rest;
    mass[p] = stats.mass;
    gap[p] = stats.gap;
  }
};

template <class V, class Real = hn::TFromV<V>>
HWY_INLINE V reference_keys(V max) {
  return hn::IfThenZeroElse(hn::Eq(max, splat(-infinity<Real>())), max);
}

// Where the panel after this one will be read from, in bytes.
struct NextPanel {
  const void* base = nullptr;
  int64_t position_stride = 0;
  int64_t class_stride = 0;
};

// Fills in `max` and `rest`, and the panel `powers` with exp(key - max). Like all panel loops it
// runs on to the end of the last vector.
template <class Real, class Powers = std::nullptr_t>
void panel_stats(const Real* keys, int64_t num_classes, int64_t num_positions,
                 const LogitMap<Real>& map, NextPanel next, PanelStats<Real>& stats,
                 Powers powers = kDiscard) {
  constexpr int64_t kN = kLanes<Real>;
  static_assert(kPanelPositions % (4 * kN) == 0);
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
    const Pair<Real> reference{reference_keys(max.first), reference_keys(max.second)};
    ExpSum<Real, true> first;
    ExpSum<Real, true> second;
    for (int64_t c = 0, at = p; c < num_classes;) {
      const Pair<Real> before{first.begin_group(), second.begin_group()};
      for (const int64_t end = std::min(c + kGroupTerms, num_classes); c < end;
           ++c, at += kPanelPitch) {
        for (int64_t line = 0; line < 2 * kN; line += kCacheLine / sizeof(Real)) {
          prefetch(next.base,
                   p * next.position_stride + c * next.class_stride + line * sizeof(Real));
        }
        const auto x = load_pair(keys + at);
        const Pair<Real> power{first.add(x.first - reference.first, exp),
                               second.add(x.second - reference.second, exp)};
        if constexpr (std::is_pointer_v<Powers>) store_pair<false>(power, powers + at);
      }
      first.end_group(before.first);
      second.end_group(before.second);
    }
    const auto rest = [](const ExpSum<Real, true>& total) HWY_ATTR {
      return total.sum + hn::Max(total.tie_counts() - splat(Real{1}), splat(Real{0}));
    };
    store_pair<false>({rest(first), rest(second)}, stats.rest + p);
  }
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
