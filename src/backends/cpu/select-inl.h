// Finds the largest elements of a dense row without sorting it.
#if defined(LOGITKIT_CPU_SELECT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_SELECT_INL_H_
#undef LOGITKIT_CPU_SELECT_INL_H_
#else
#define LOGITKIT_CPU_SELECT_INL_H_
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <optional>

#include "backends/cpu/simd/blocks-inl.h"
#include "core/layout.h"
#include "core/workspace.h"
#include "rules/order.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

template <class T>
HWY_NOINLINE int64_t count_nans(const T* values, int64_t count) {
  int64_t nans = 0;
  int64_t i = 0;
  for (; i + kLanes<RealOf<T>> <= count; i += kLanes<RealOf<T>>) {
    const auto v = load(values + i);
    nans += kLanes<RealOf<T>> - static_cast<int64_t>(hn::CountTrue(Tag<RealOf<T>>(), hn::Eq(v, v)));
  }
  for (; i < count; ++i) nans += std::isnan(widen(values[i])) ? 1 : 0;
  return nans;
}

// The largest or smallest of at least one element, or NaN if any is.
template <bool kLargest, class T, class Real = RealOf<T>>
HWY_INLINE Real block_extreme(const T* values, int64_t count) {
  constexpr int64_t kN = kLanes<Real>;
  if (count < kN) {
    Real best = widen(values[0]);
    for (int64_t i = 1; i < count; ++i) {
      const Real value = widen(values[i]);
      if (value != value || (kLargest ? value > best : value < best)) best = value;
    }
    return best;
  }
  const auto better = [](Vec<Real> a, Vec<Real> b)
                          HWY_ATTR { return kLargest ? hn::Max(a, b) : hn::Min(a, b); };
  // A maximum may drop a NaN, but a sum keeps it, and runs on other units of the processor.
  auto best = load(values + count - kN);
  auto sum = best;
  int64_t i = 0;
  for (; i + 8 * kN <= count; i += 8 * kN) {
    for (int64_t line = 0; line < int64_t{8 * kN * sizeof(T)}; line += kCacheLine) {
      prefetch(values + i, kPrefetchBytes + line);
    }
    const auto a = load_pair(values + i);
    const auto b = load_pair(values + i + 2 * kN);
    const auto c = load_pair(values + i + 4 * kN);
    const auto d = load_pair(values + i + 6 * kN);
    best = better(best, better(better(better(a.first, a.second), better(b.first, b.second)),
                               better(better(c.first, c.second), better(d.first, d.second))));
    sum = sum + (((a.first + a.second) + (b.first + b.second)) +
                 ((c.first + c.second) + (d.first + d.second)));
  }
  for (; i + kN <= count; i += kN) {
    best = better(best, load(values + i));
    sum = sum + load(values + i);
  }
  // Opposite infinities also sum to NaN.
  if (!hn::AllTrue(Tag<Real>(), hn::Eq(sum, sum)) && count_nans(values, count) > 0) {
    return not_a_number<Real>();
  }
  return kLargest ? max_of_lanes(best) : -max_of_lanes(hn::Neg(best));
}

// The index of the first element that equals `wanted`, or is NaN as it is. `count` if none does.
template <class T, class Real = RealOf<T>>
HWY_INLINE int64_t find_first(const T* values, int64_t count, Real wanted) {
  const bool wants_nan = std::isnan(wanted);
  int64_t i = 0;
  for (; i + kLanes<Real> <= count; i += kLanes<Real>) {
    const auto v = load(values + i);
    const auto found = wants_nan ? hn::Not(hn::Eq(v, v)) : hn::Eq(v, splat(wanted));
    if (!hn::AllFalse(Tag<Real>(), found)) break;
  }
  while (i < count && order_key(widen(values[i])) != order_key(wanted)) ++i;
  return i;
}

// A bit for each lane, the first lowest.
template <class Real>
HWY_INLINE unsigned bits_of(hn::Mask<Tag<Real>> mask) {
  uint8_t bytes[8] = {};
  hn::StoreMaskBits(Tag<Real>(), mask, bytes);
  return bytes[0] | (kLanes<Real> > 8 ? bytes[1] << 8 : 0);
}

// For each set of lanes, their numbers in order.
template <class Real>
static constexpr auto kChosenLanes = [] {
  std::array<std::array<hwy::MakeSigned<Real>, kLanes<Real>>, 1 << kLanes<Real>> table{};
  for (size_t bits = 0; bits < table.size(); ++bits) {
    for (int lane = 0, place = 0; lane < kLanes<Real>; ++lane) {
      if ((bits >> lane & 1) != 0) table[bits][place++] = lane;
    }
  }
  return table;
}();

// Highway's CompressStore, whose table GCC copies to the stack at every call in release 1.0.3.
template <class Real>
HWY_INLINE int64_t store_chosen(Vec<Real> v, hn::Mask<Tag<Real>> chosen, Real* to) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_SCALAR
  store(hn::Compress(v, chosen), to);
#else
  const auto* lanes = kChosenLanes<Real>[bits_of<Real>(chosen)].data();
  store(hn::TableLookupLanes(v, hn::SetTableIndices(Tag<Real>(), lanes)), to);
#endif
  return static_cast<int64_t>(hn::CountTrue(Tag<Real>(), chosen));
}

// Calls `visit(index)` in order for each element that is at least `floor`, while it returns true.
template <class Real, class Visitor>
HWY_INLINE bool for_each_at_least(const Real* values, int64_t begin, int64_t end, Real floor,
                                  const Visitor& visit) {
  int64_t i = begin;
  for (; i + kLanes<Real> <= end; i += kLanes<Real>) {
    const auto found = hn::Ge(load(values + i), splat(floor));
    if (hn::AllFalse(Tag<Real>(), found)) continue;
    for (unsigned lanes = bits_of<Real>(found); lanes != 0; lanes &= lanes - 1) {
      if (!visit(i + std::countr_zero(lanes))) return false;
    }
  }
  for (; i < end; ++i) {
    if (values[i] >= floor && !visit(i)) return false;
  }
  return true;
}

// A row with the maximum of each block, by which later passes skip most blocks.
template <class Real>
struct ScannedRow {
  // Below the smallest, the maxima cost more than they save. Above the largest, they skip little.
  static constexpr int64_t kSmallestBlock = 32;
  static constexpr int64_t kLargestBlock = 256;

  const Real* values;
  int64_t count;
  int64_t block;
  const Real* maxima;
  Real max;  // NaN if any element is. The maxima are then incomplete.

  // For a search of the `k` largest. `maxima` holds most_blocks(count) numbers.
  static HWY_NOINLINE ScannedRow of(const Real* values, int64_t count, int64_t k, Real* maxima) {
    const auto fitting = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(count / k / 4)));
    const int64_t block = 2 * k * kSmallestBlock > count
                              ? kLargestBlock
                              : std::clamp(fitting, kSmallestBlock, kLargestBlock);
    ScannedRow row{values, count, block, maxima, not_a_number<Real>()};
    for (int64_t begin = 0, b = 0; begin < count; begin += block, ++b) {
      maxima[b] = block_extreme<true>(values + begin, std::min(block, count - begin));
      if (std::isnan(maxima[b])) return row;
    }
    row.max = block_extreme<true>(maxima, row.blocks());
    return row;
  }

  static int64_t most_blocks(int64_t count) { return ceil_div(count, kSmallestBlock); }
  int64_t blocks() const { return ceil_div(count, block); }
  int64_t end_of(int64_t b) const { return std::min(count, (b + 1) * block); }

  HWY_INLINE int64_t first_max() const {
    const int64_t begin = find_first(maxima, blocks(), max) * block;
    return begin + find_first(values + begin, count - begin, max);
  }

  // for_each_at_least, from element `begin` on.
  template <class Visitor>
  HWY_INLINE bool visit_at_least(int64_t begin, Real floor, const Visitor& visit) const {
    return for_each_at_least(maxima, begin / block, blocks(), floor, [&](int64_t b) HWY_ATTR {
      return for_each_at_least(values, std::max(begin, b * block), end_of(b), floor, visit);
    });
  }
};

// Where a sum over the elements, from the largest down, reaches what was needed.
template <class Real>
struct Threshold {
  Real value;
  uint64_t missing;  // What the elements equal to `value` must still supply: at least 1.
};

// The few elements of a row that can be among its largest, in the row's order.
template <class Real>
struct Shortlist {
  const Real* values;
  const int64_t* indices;
  int64_t count;
};

// One worker's scratch memory for rows of one length, and the searches that use it.
template <class Real>
class Selector {
 public:
  void prepare(Workspace& workspace, int64_t count) {
    for (Real*& spare : spares_) spare = workspace.take<Real>(count + kLanes<Real>);
    capacity_ = count / 4;
    listed_values_ = workspace.take<Real>(capacity_);
    listed_indices_ = workspace.take<int64_t>(capacity_);
  }

  // Halves the range of values until one is left, keeping only the elements within it.
  // `measure(values, count)` sums a quantity over elements, and that over all of them is at least
  // `need`, which is at least 1. `guess`, if it lies in the range, is tried first. No NaN.
  template <class Measure>
  HWY_INLINE Threshold<Real> threshold(const Real* values, int64_t count, uint64_t need,
                                       const Measure& measure, Real guess = infinity<Real>()) {
    int spare = 0;
    for (int round = 0;; ++round) {
      const Range range = range_of(values, count);
      if (range.low == range.high) return {range.low, need};
      const bool guesses = round == 0 && guess >= range.low && guess < range.high;
      const Real pivot = guesses ? guess : middle(range, round);
      Real* const kept = spares_[spare];
      const int64_t above = keep<true>(values, count, pivot, kept);
      const uint64_t sum = measure(kept, above);
      if (sum >= need) {
        count = above;
      } else {
        need -= sum;
        count = keep<false>(values, count, pivot, kept);
      }
      values = kept;
      spare = 1 - spare;
    }
  }

  HWY_NOINLINE Threshold<Real> kth_largest(const Real* values, int64_t count, int64_t k) {
    return threshold(values, count, k,
                     [](const Real*, int64_t size) { return static_cast<uint64_t>(size); });
  }

  // Among the elements that are not NaN, of which there are at least k.
  HWY_NOINLINE Threshold<Real> kth_largest_number(const Real* values, int64_t count, int64_t k) {
    return kth_largest(spares_[1], keep<false>(values, count, infinity<Real>(), spares_[1]), k);
  }

  // The k-th largest of the blocks' maxima is a floor for the row's k largest. Elements below
  // `lowest` are left out too. Gives nothing if the list would not be short.
  HWY_NOINLINE std::optional<Shortlist<Real>> shortlist(const ScannedRow<Real>& row, int64_t k,
                                                        Real lowest) {
    if (row.blocks() < k) return {};
    Real floor = std::max(kth_largest(row.maxima, row.blocks(), k).value, lowest);
    if (const auto list = list_from(row, k, floor, std::min(kUsualPerPick * k, capacity_))) {
      return list;
    }
    // The largest elements crowd into few blocks, as in a rising row. Those around the maximum then
    // give a higher floor.
    const int64_t width = std::min(2 * k, row.count);
    const int64_t first = std::clamp<int64_t>(row.first_max() - k, 0, row.count - width);
    floor = std::max(floor, kth_largest(row.values + first, width, k).value);
    return list_from(row, k, floor, capacity_);
  }

 private:
  // After these, the middle is taken among the bits, which ends within 64 rounds for any values.
  static constexpr int kArithmeticRounds = 16;

  // In a row of no particular order, the blocks' floor lets fewer than this through for each of k.
  static constexpr int64_t kUsualPerPick = 4;

  // Ties go to the lowest index, so once k elements are listed only higher ones can matter.
  HWY_NOINLINE std::optional<Shortlist<Real>> list_from(const ScannedRow<Real>& row, int64_t k,
                                                        Real floor, int64_t most) {
    int64_t listed = 0;
    const auto list = [&](int64_t i) HWY_ATTR {
      listed_values_[listed] = row.values[i];
      listed_indices_[listed++] = i;
    };
    if (most < k) return {};
    const bool is_complete = row.visit_at_least(0, floor, [&](int64_t i) HWY_ATTR {
      list(i);
      return listed < k;
    }) || floor == infinity<Real>();
    const Real above = value_of_key<Real>(order_key(floor) + 1);
    const bool fits = is_complete || row.visit_at_least(listed_indices_[k - 1] + 1, above,
                                                        [&](int64_t i) HWY_ATTR {
                                                          if (listed == most) return false;
                                                          list(i);
                                                          return true;
                                                        });
    if (!fits) return {};
    return Shortlist<Real>{listed_values_, listed_indices_, listed};
  }

  struct Range {
    Real low;
    Real high;
  };

  static HWY_NOINLINE Range range_of(const Real* values, int64_t count) {
    constexpr int64_t kN = kLanes<Real>;
    if (count < 2 * kN) {
      Range range{values[0], values[0]};
      for (int64_t i = 1; i < count; ++i) {
        range = {std::min(range.low, values[i]), std::max(range.high, values[i])};
      }
      return range;
    }
    const auto last = load_pair(values + count - 2 * kN);
    auto low = hn::Min(last.first, last.second);
    auto high = hn::Max(last.first, last.second);
    for (int64_t i = 0; i + 2 * kN < count; i += 2 * kN) {
      const auto x = load_pair(values + i);
      low = hn::Min(low, hn::Min(x.first, x.second));
      high = hn::Max(high, hn::Max(x.first, x.second));
    }
    return {-max_of_lanes(hn::Neg(low)), max_of_lanes(high)};
  }

  // In [low, high), so that both sides of it hold an element.
  static HWY_INLINE Real middle(const Range& range, int round) {
    if (range.high == infinity<Real>()) return std::numeric_limits<Real>::max();
    const Real mean = range.low / 2 + range.high / 2;
    if (round < kArithmeticRounds && mean >= range.low && mean < range.high) return mean;
    const auto low = order_key(range.low);
    return value_of_key<Real>(low + (order_key(range.high) - low) / 2);
  }

  // Copies the elements above `pivot`, or the others. `to` has room for one more vector.
  template <bool kAbove>
  static HWY_NOINLINE int64_t keep(const Real* values, int64_t count, Real pivot, Real* to) {
    int64_t kept = 0;
    int64_t i = 0;
    for (; i + kLanes<Real> <= count; i += kLanes<Real>) {
      const auto v = load(values + i);
      const auto wanted = kAbove ? hn::Gt(v, splat(pivot)) : hn::Le(v, splat(pivot));
      kept += store_chosen(v, wanted, to + kept);
    }
    for (; i < count; ++i) {
      to[kept] = values[i];
      kept += (kAbove ? values[i] > pivot : values[i] <= pivot) ? 1 : 0;
    }
    return kept;
  }

  Real* spares_[2];
  int64_t capacity_;
  Real* listed_values_;
  int64_t* listed_indices_;
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
