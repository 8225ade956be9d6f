// RowStats with vectors along dense rows.
#if defined(LOGITKIT_CPU_ROW_STATS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_ROW_STATS_INL_H_
#undef LOGITKIT_CPU_ROW_STATS_INL_H_
#else
#define LOGITKIT_CPU_ROW_STATS_INL_H_
#endif

#include <algorithm>
#include <cmath>

#include "backends/cpu/rows/panel-inl.h"
#include "backends/cpu/simd/exp-inl.h"
#include "core/layout.h"
#include "rules/row_stats.h"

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

// Unspecified if an element is NaN. `count` is at least two vectors of Reals.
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

  // Over all lanes, and without one of the ties. A block of -inf has none with its reference.
  HWY_INLINE Real sum_exp_others() const {
    if constexpr (!kCountTies) return sum_of_lanes(sum);
    const auto count = sum_of_lanes(ties);
    return sum_of_lanes(sum) + static_cast<Real>(count - (count > 0 ? 1 : 0));
  }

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

// The block's sums of exp(key - max) in each lane. Each term goes to `powers`. `chore()` is called
// for every four vectors.
template <bool kHoldsMax, class T, class Real, class Powers, class Chore>
HWY_INLINE ExpSum<Real, kHoldsMax> block_sums(const T* keys, int64_t count, Real max,
                                              const Exp2<Real> exp, Prefetcher& ahead,
                                              Powers powers, Chore&& chore) {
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
  return total;
}

// Their total, less 1 if the block holds the maximum.
template <bool kHoldsMax, class T, class Real = RealOf<T>, class Powers = std::nullptr_t,
          class Chore = NoChore>
HWY_INLINE Real block_rest(const T* keys, int64_t count, Real max, const Exp2<Real> exp,
                           Prefetcher& ahead, Powers powers = kDiscard, Chore&& chore = {}) {
  return block_sums<kHoldsMax>(keys, count, max, exp, ahead, powers, chore).sum_exp_others();
}

// Gathers a row's statistics block by block, in double so that no width loses accuracy.
template <class Real>
class RowScanner {
 public:
  HWY_INLINE explicit RowScanner(const LogitMap<Real>& map)
      : exp_(map.slope_log2), slope_(map.slope) {}

  // The first step for a block of at least kShortestRow keys, after which reference() is its own.
  template <class T>
  HWY_INLINE void look_at(const T* keys, int64_t count) {
    const Real max = block_max(keys, count);
    holds_max_ = max > max_;
    if (!holds_max_) return;
    // Nothing but NaN or a spread target can be behind a maximum of -inf.
    const bool first = stats_.max == -infinity<double>() && stats_.mass == 0;
    if (!first) stats_ = rescaled<double>(max, stats_, slope_);
    stats_.max = max_ = max;
  }

  // The second step. `powers` receives exp(key - reference()) for each key.
  template <class T, class Powers = std::nullptr_t, class Chore = NoChore>
  HWY_INLINE void add_block(const T* keys, int64_t count, Prefetcher& ahead,
                            Powers powers = kDiscard, Chore&& chore = {}) {
    stats_.sum_exp_others +=
        holds_max_ ? block_rest<true>(keys, count, reference(), exp_, ahead, powers, chore)
                   : block_rest<false>(keys, count, reference(), exp_, ahead, powers, chore);
  }

  // The spread target's `mass` and `gap` over the last block, taken against reference().
  HWY_INLINE void add_spread(Real mass, Real gap) {
    stats_.mass += mass;
    stats_.gap += gap;
  }

  HWY_INLINE Real reference() const { return shift_of(max_); }
  HWY_INLINE RowStats<Real> stats() const {
    RowStats<Real> stats = stats_.as<Real>();
    stats.max = max_;
    return stats;
  }

 private:
  Exp2<Real> exp_;
  double slope_;
  RowStats<double> stats_ = RowStats<double>::empty();
  // The maximum as it was read. Narrowing `stats_.max` would flush a subnormal one to zero, and
  // ExpSum would then find no key equal to it and count it twice.
  Real max_ = -infinity<Real>();
  bool holds_max_ = false;
};

// Whether a row is one block, so that its powers are all taken against its maximum.
inline bool is_short_row(int64_t size) { return size < kLongestBlock; }

// Fills in `max` and `sum_exp_others` for short rows, and `powers` unless its data is null. A row
// whose entry in `counts` is not 1 is not read, and gets zeros. `counts` may be null.
template <class T, class Real = RealOf<T>>
HWY_NOINLINE void scan_short_rows(const Rows<const T> rows, int64_t num_rows, int64_t size,
                                  const RealOf<T>* counts, Real rate, Real* HWY_RESTRICT max,
                                  Real* HWY_RESTRICT sum_exp_others, const Rows<Real> powers) {
  const Exp2<Real> exp(rate);
  const auto is_read = [=](int64_t i) { return counts == nullptr || counts[i] == 1; };
  // A block's worth of rows takes each step together, so that no step waits for the one before.
  const int64_t group = ceil_div(kBlock, size);
  const int64_t lead = 2 * group * rows.pitch * int64_t{sizeof(T)};
  ExpSum<Real, true> sums[kBlock / kShortestRow];
  for (int64_t first = 0; first < num_rows; first += group) {
    const int64_t end = std::min(first + group, num_rows);
    for (int64_t i = first; i < end; ++i) max[i] = is_read(i) ? block_max(rows[i], size) : 0;
    const auto sum_rows = [&](const auto& powers_of) HWY_ATTR __attribute__((always_inline)) {
      for (int64_t i = first; i < end; ++i) {
        if (!is_read(i)) continue;
        Prefetcher ahead{rows[i], lead, 2};
        sums[i - first] =
            block_sums<true>(rows[i], size, shift_of(max[i]), exp, ahead, powers_of(i), NoChore());
      }
    };
    if (powers.data == nullptr) {
      sum_rows([](int64_t /*i*/) { return kDiscard; });
    } else {
      sum_rows([=](int64_t i) { return powers[i]; });
    }
    for (int64_t i = first; i < end; ++i)
      sum_exp_others[i] = is_read(i) ? sums[i - first].sum_exp_others() : 0;
  }
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
