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

// Unspecified if an element is NaN. `count` is at least one vector.
template <class T>
HWY_INLINE RealOf<T> block_max(const T* keys, int64_t count) {
  constexpr int64_t kN = kLanes<RealOf<T>>;
  auto a = load(keys + count - kN);
  auto b = a;
  int64_t i = 0;
  for (; i + 4 * kN <= count; i += 4 * kN) {
    const auto x = load_shuffled(keys + i);
    const auto y = load_shuffled(keys + i + 2 * kN);
    a = hn::Max(a, hn::Max(x.first, x.second));
    b = hn::Max(b, hn::Max(y.first, y.second));
  }
  for (; i + kN <= count; i += kN) a = hn::Max(a, load(keys + i));
  return max_of_lanes(hn::Max(a, b));
}

// Sums exp(key - max) in each lane. With kCountTies, keys equal to the maximum are counted apart,
// so that their ones do not round the small terms away.
template <class Real, bool kCountTies>
struct ExpSum {
  Vec<Real> sum;
  Vec<Real> ties;

  // Written out because GCC compiles an implicit constructor without the target's instructions.
  HWY_INLINE ExpSum() : sum(splat(Real{0})), ties(sum) {}

  HWY_INLINE void add(Vec<Real> below_max, const Exp2<Real>& exp) {
    if constexpr (kCountTies) {
      const auto tie = hn::Eq(below_max, hn::Zero(Tag<Real>()));
      sum = sum + hn::IfThenZeroElse(tie, exp(below_max));
      ties = ties + hn::IfThenElseZero(tie, splat(Real{1}));
    } else {
      sum = exp.add_to(sum, below_max);
    }
  }
};

// The block's sum of exp(key - max), less 1 if it holds the maximum.
template <bool kHoldsMax, class T, class Real = RealOf<T>>
HWY_INLINE Real block_rest(const T* keys, int64_t count, Real max, const Exp2<Real>& exp,
                           Prefetcher& ahead) {
  constexpr int64_t kN = kLanes<Real>;
  const auto reference = splat(max);
  ExpSum<Real, kHoldsMax> a;
  ExpSum<Real, kHoldsMax> b;
  Prefetcher local = ahead;
  int64_t i = 0;
  for (; i + 4 * kN <= count; i += 4 * kN) {
    local.advance<4 * kN * sizeof(T)>();
    const auto x = load_shuffled(keys + i);
    const auto y = load_shuffled(keys + i + 2 * kN);
    a.add(x.first - reference, exp);
    b.add(x.second - reference, exp);
    a.add(y.first - reference, exp);
    b.add(y.second - reference, exp);
  }
  for (; i + kN <= count; i += kN) {
    local.advance<kN * sizeof(T)>();
    a.add(load(keys + i) - reference, exp);
  }
  if (i < count) {
    const auto last = load(keys + count - kN) - reference;
    b.add(hn::IfThenElse(last_lanes<Real>(count - i), last, splat(-infinity<Real>())), exp);
  }
  ahead = local;
  const Real sum = sum_of_lanes(a.sum + b.sum);
  return kHoldsMax ? sum + (sum_of_lanes(a.ties + b.ties) - 1) : sum;
}

// Gathers a row's statistics block by block, in double so that no width loses accuracy.
template <class Real>
class RowScanner {
 public:
  HWY_INLINE explicit RowScanner(const LogitMap<Real>& map)
      : exp_(map.slope_log2), slope_(map.slope) {}

  // `count` is at least one vector.
  template <class T>
  HWY_INLINE void add_block(const T* keys, int64_t count, Prefetcher& ahead) {
    const Real max = block_max(keys, count);
    if (max > stats_.max) {
      // Nothing but NaN or a spread target can be behind a maximum of -inf.
      const bool first = stats_.max == -infinity<double>() && stats_.mass == 0;
      if (!first) stats_ = seen_from<double>(max, stats_, slope_);
      stats_.max = max;
      stats_.rest += block_rest<true>(keys, count, max, exp_, ahead);
    } else {
      stats_.rest += block_rest<false>(keys, count, reference(), exp_, ahead);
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

// Of a dense row, or a part of one, of at least kShortestRow logits and with no cap.
template <class T, class Real = RealOf<T>>
HWY_INLINE RowStats<Real> dense_row_stats(const T* logits, int64_t count, const LogitMap<Real>& map,
                                          Prefetcher& ahead) {
  RowScanner<Real> scanner(map);
  const Pieces blocks(count, kBlock);
  for (int64_t block = 0; block < blocks.count(); ++block) {
    scanner.add_block(logits + blocks.begin(block), blocks.length(block), ahead);
  }
  return scanner.stats();
}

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

// Fills in `max` and `rest`. Like all panel loops it runs on to the end of the last vector.
template <class Real>
void panel_stats(const Real* keys, int64_t num_classes, int64_t num_positions,
                 const LogitMap<Real>& map, NextPanel next, PanelStats<Real>& stats) {
  const Exp2<Real> exp(map.slope_log2);
  for (int64_t p = 0; p < num_positions; p += kLanes<Real>) {
    auto max = load(keys + p);
    for (int64_t c = 1; c < num_classes; ++c) max = hn::Max(max, load(keys + c * kPanelPitch + p));
    const auto reference = reference_keys(max);
    ExpSum<Real, true> total;
    for (int64_t c = 0; c < num_classes; ++c) {
      prefetch(next.base, p * next.position_stride + c * next.class_stride);
      total.add(load(keys + c * kPanelPitch + p) - reference, exp);
    }
    store(max, stats.max + p);
    store(total.sum + hn::Max(total.ties - splat(Real{1}), splat(Real{0})), stats.rest + p);
  }
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
