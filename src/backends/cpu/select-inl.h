// Selection for argmax, topk and the sampler: finds a row's largest elements without sorting it.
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
#include <utility>

#include "backends/cpu/simd/blocks-inl.h"
#include "backends/cpu/simd/float_mode.h"
#include "core/executor.h"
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

// The maximum (or minimum) of `count` >= 1 elements. It is NaN if any element is NaN.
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
  // A SIMD maximum may drop a NaN, so a running sum detects it. The additions are nearly free,
  // because they use other execution ports.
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
  // inf + -inf is NaN too, so a NaN sum has to be confirmed.
  if (!hn::AllTrue(Tag<Real>(), hn::Eq(sum, sum)) && count_nans(values, count) > 0) {
    return not_a_number<Real>();
  }
  return kLargest ? max_of_lanes(best) : -max_of_lanes(hn::Neg(best));
}

// The index of the first element that equals `wanted`, or `count` if none does. NaN matches NaN.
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

// The mask as an integer whose bit i is lane i.
template <class Real>
HWY_INLINE unsigned bits_of(hn::Mask<Tag<Real>> mask) {
  uint8_t bytes[8] = {};
  hn::StoreMaskBits(Tag<Real>(), mask, bytes);
  return bytes[0] | (kLanes<Real> > 8 ? bytes[1] << 8 : 0);
}

// For each bit mask, the permutation that moves the selected lanes to the front.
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

// Stores the selected lanes contiguously and returns their number. Highway's CompressStore does
// the same, but in release 1.0.3 GCC copies its table to the stack at every call.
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

// Calls `visit(index)` for each element >= `floor`, in order, and stops when it returns false.
// Returns whether the scan reached the end.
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

// Calls `body(first, last)` on ranges of a row's blocks: on `threads`, or here if that is null.
template <class Body>
HWY_INLINE void for_each_block(Executor* threads, int64_t blocks, int64_t cost, const Body& body) {
  if (threads == nullptr) return body(0, blocks);
  threads->for_each(blocks, cost, [&](int64_t first, int64_t last, int) HWY_ATTR {
    const ExactArithmetic exact;
    body(first, last);
  });
}

// A row and the maximum of each of its blocks, which lets later passes skip most blocks. They read
// `values`, so a row that is not a dense array of Real is converted, but only in the blocks that
// `convert` is asked for.
template <class Real>
struct ScannedRow {
  // With smaller blocks the maxima cost more than they save. With larger ones too few are skipped.
  static constexpr int64_t kSmallestBlock = 32;
  static constexpr int64_t kLargestBlock = 256;
  // The scan covers this many elements in one unit of the executor's cost.
  static constexpr int64_t kScannedPerCost = 4;

  const Real* values;
  int64_t count;
  int64_t block;
  const Real* maxima;
  Real max;  // NaN if any element is NaN.
  InStrip source;
  Real* unconverted;  // `values`, until every block has been converted into it. Then null.

  // Scans a row for a search of its `k` largest elements. `maxima` has room for most_blocks(count)
  // numbers. `copy` has room for the row, and may be null for a dense array of Real. If `threads`
  // is given, they share the blocks.
  static HWY_NOINLINE ScannedRow of(InStrip from, int64_t count, int64_t k, Real* maxima,
                                    Real* copy = nullptr, Executor* threads = nullptr) {
    if (from.stride != 1 || real_dtype(from.dtype) != dtype_of<Real>()) {
      copy_to_buffer(from, count, copy);
      from = {std::exchange(copy, nullptr), dtype_of<Real>(), 0, 1};
    }
    // About 4k blocks make the k-th largest block maximum a tight lower bound.
    const auto fitting = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(count / k / 4)));
    const int64_t block = 2 * k * kSmallestBlock > count
                              ? kLargestBlock
                              : std::clamp(fitting, kSmallestBlock, kLargestBlock);
    ScannedRow row{copy != nullptr ? copy : from.as<Real>(), count, block, maxima, 0, from, copy};
    const auto scan = [&](int64_t first, int64_t last) HWY_ATTR {
      visit_stored_as<Real>(from.dtype, [&]<class T>(T /*type*/) HWY_ATTR {
        for (int64_t b = first; b < last; ++b) {
          maxima[b] = block_extreme<true>(from.as<T>() + b * block, row.end_of(b) - b * block);
        }
      });
    };
    for_each_block(threads, row.blocks(), block / kScannedPerCost, scan);
    row.max = count <= block ? maxima[0] : block_extreme<true>(maxima, row.blocks());
    return row;
  }

  static HWY_INLINE ScannedRow of(const Real* values, int64_t count, int64_t k, Real* maxima) {
    return of(InStrip{values, dtype_of<Real>(), 0, 1}, count, k, maxima);
  }

  // Makes `values` valid in every block whose maximum is at least `floor`.
  HWY_INLINE void convert(Real floor) const {
    if (unconverted == nullptr) return;
    for_each_at_least(maxima, 0, blocks(), floor, [&](int64_t b) HWY_ATTR {
      copy_to_buffer(source.from(b * block), end_of(b) - b * block, unconverted + b * block);
      return true;
    });
  }

  HWY_INLINE void convert_all() {
    if (unconverted != nullptr) copy_to_buffer(source, count, std::exchange(unconverted, nullptr));
  }

  static int64_t most_blocks(int64_t count) { return ceil_div(count, kSmallestBlock); }
  int64_t blocks() const { return ceil_div(count, block); }
  int64_t end_of(int64_t b) const { return std::min(count, (b + 1) * block); }

  HWY_INLINE int64_t first_max() const {
    const int64_t b = find_first(maxima, blocks(), max);
    convert(max);
    return b * block + find_first(values + b * block, end_of(b) - b * block, max);
  }

  // Like for_each_at_least on elements [begin, count), but skips blocks that lie below `floor`.
  template <class Visitor>
  HWY_INLINE bool visit_at_least(int64_t begin, Real floor, const Visitor& visit) const {
    return for_each_at_least(maxima, begin / block, blocks(), floor, [&](int64_t b) HWY_ATTR {
      return for_each_at_least(values, std::max(begin, b * block), end_of(b), floor, visit);
    });
  }
};

// The value at which a cumulative sum over the elements, in descending order, reaches its goal.
template <class Real>
struct Threshold {
  Real value;
  uint64_t missing;  // The goal minus the sum over the elements above `value`. At least 1.
};

// Candidates for a row's k largest elements, in the row's order.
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

  // A quickselect that bisects the range of values, and keeps only the elements inside the range.
  // `measure(values, count)` sums a quantity over elements: 1 each for top-k, the probability for
  // top-p. `need` is the goal, with 1 <= need <= measure(all elements). `guess` is the first pivot
  // if it lies in the range. No element may be NaN.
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

  // Like kth_largest, but skips NaNs. At least k elements must be left.
  HWY_NOINLINE Threshold<Real> kth_largest_number(const Real* values, int64_t count, int64_t k) {
    return kth_largest(spares_[1], keep<false>(values, count, infinity<Real>(), spares_[1]), k);
  }

  // Lists the elements that are >= `lowest` and >= the k-th largest block maximum, which is a lower
  // bound on the row's k-th largest element. Returns nothing if that list would be long. Unless
  // `all_ties`, it may leave out later elements that equal the k-th largest.
  HWY_NOINLINE std::optional<Shortlist<Real>> shortlist(ScannedRow<Real>& row, int64_t k,
                                                        Real lowest, bool all_ties = false) {
    if (row.blocks() < k) return {};
    Real floor = std::max(kth_largest(row.maxima, row.blocks(), k).value, lowest);
    row.convert(floor);
    if (const auto list =
            list_from(row, k, floor, std::min(kUsualPerPick * k, capacity_), all_ties)) {
      return list;
    }
    // The list overflowed, so the largest elements lie in few blocks, as in a sorted row. The k-th
    // largest of the 2k elements around the maximum is then a better lower bound.
    row.convert_all();
    const int64_t width = std::min(2 * k, row.count);
    const int64_t first = std::clamp<int64_t>(row.first_max() - k, 0, row.count - width);
    floor = std::max(floor, kth_largest(row.values + first, width, k).value);
    return list_from(row, k, floor, capacity_, all_ties);
  }

 private:
  // After this many rounds the pivot bisects the bit patterns and not the values, which ends within
  // 64 more rounds for any input.
  static constexpr int kArithmeticRounds = 16;

  // In a row in random order, fewer than this many times k elements pass the lower bound.
  static constexpr int64_t kUsualPerPick = 4;

  // Ties go to the lowest index, so once k elements are listed, only those above `floor` are added,
  // unless `all_ties`. Returns nothing if there are more than `most`.
  HWY_NOINLINE std::optional<Shortlist<Real>> list_from(const ScannedRow<Real>& row, int64_t k,
                                                        Real floor, int64_t most, bool all_ties) {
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
    const Real above = all_ties ? floor : value_of_key<Real>(order_key(floor) + 1);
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

  // A pivot in [low, high), so that neither side of the partition is empty.
  static HWY_INLINE Real middle(const Range& range, int round) {
    if (range.high == infinity<Real>()) return std::numeric_limits<Real>::max();
    const Real mean = range.low / 2 + range.high / 2;
    if (round < kArithmeticRounds && mean >= range.low && mean < range.high) return mean;
    const auto low = order_key(range.low);
    return value_of_key<Real>(low + (order_key(range.high) - low) / 2);
  }

  // Copies the elements > `pivot` if kAbove, and otherwise those <= `pivot`. It may write up to one
  // vector past the last of them.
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
