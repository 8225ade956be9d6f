// Sorts by the order of rules/order.h, with no branch that depends on the values.
#if defined(LOGITKIT_CPU_SORT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_SORT_INL_H_
#undef LOGITKIT_CPU_SORT_INL_H_
#else
#define LOGITKIT_CPU_SORT_INL_H_
#endif

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "backends/cpu/simd/vectors-inl.h"
#include "core/workspace.h"
#include "rules/order.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// One worker's scratch memory for up to a given number of values.
template <class Real>
class Sorter {
 public:
  void prepare(Workspace& workspace, int64_t most) {
    for (Key*& keys : keys_) keys = workspace.take<Key>(most + 2 * kN);
    for (int64_t*& order : orders_) order = workspace.take<int64_t>(most);
  }

  // A stable argsort, in descending order.
  HWY_INLINE const int64_t* order_of(const Real* values, int64_t count) {
    if (count <= kMostCountedSingly) return count_ranks_singly(values, count);
    Key* HWY_RESTRICT keys = keys_[0];
    for (int64_t i = 0; i < count; ++i) keys[i] = key_of(values[i]);
    return count <= kMostCounted ? count_ranks(count) : sort_by_digits(count);
  }

 private:
  using Key = hwy::MakeSigned<Real>;
  static constexpr int64_t kN = kLanes<Key>;
  // A rank sort compares all pairs, and beats the radix sort up to a few dozen vectors.
  static constexpr int64_t kMostCounted = 40 * kN;
  // Up to this count scalars win, because a vector load of keys that were just stored stalls.
  static constexpr int64_t kMostCountedSingly = 4;
  static constexpr int kDigitBits = 8;
  static constexpr int kDigits = 8 * sizeof(Key) / kDigitBits;

  // order_key as a signed integer, which SIMD can compare. It is never the type's minimum, so
  // key - 1 does not wrap.
  static HWY_INLINE Key key_of(Real value) {
    return static_cast<Key>(order_key(value) ^ kSignBit<Real>);
  }

  // Rank sort: a value's rank is the number of values that sort before it.
  HWY_INLINE const int64_t* count_ranks_singly(const Real* values, int64_t count) {
    Key keys[kMostCountedSingly];
    for (int64_t i = 0; i < kMostCountedSingly; ++i) {
      keys[i] = i < count ? key_of(values[i]) : std::numeric_limits<Key>::lowest();
    }
    for (int64_t i = 0; i < count; ++i) {
      int64_t place = 0;
      for (int64_t j = 0; j < kMostCountedSingly; ++j) {
        place += keys[j] > keys[i] - (j < i ? 1 : 0) ? 1 : 0;
      }
      orders_[0][place] = i;
    }
    return orders_[0];
  }

  // The same on vectors. An earlier value also wins a tie, so it is compared with key - 1.
  HWY_NOINLINE const int64_t* count_ranks(int64_t count) {
    const Tag<Key> d;
    Key* const keys = keys_[0];
    Key* const places = keys_[1];
    hn::StoreU(hn::Zero(d), d, keys + count);
    for (int64_t first = 0; first < count; first += kN) {
      const auto own = hn::LoadU(d, keys + first);
      const auto lanes = hn::Iota(d, static_cast<Key>(first));
      auto place = hn::Zero(d);
      const auto tally = [&](int64_t j, Vec<Key> bar) HWY_ATTR {
        place = place - hn::VecFromMask(d, hn::Gt(splat(keys[j]), bar));
      };
      const auto lowered = own - splat(Key{1});
      int64_t j = 0;
#pragma GCC unroll 4
      for (; j < first; ++j) tally(j, lowered);
      for (; j < std::min(first + kN, count); ++j) {
        tally(j, own + hn::VecFromMask(d, hn::Gt(lanes, splat(static_cast<Key>(j)))));
      }
#pragma GCC unroll 4
      for (; j < count; ++j) tally(j, own);
      hn::StoreU(place, d, places + first);
    }
    for (int64_t i = 0; i < count; ++i) orders_[0][places[i]] = i;
    return orders_[0];
  }

  // A radix sort from the lowest digit up, which keeps the order of ties.
  HWY_NOINLINE const int64_t* sort_by_digits(int64_t count) {
    constexpr int64_t kValues = 1 << kDigitBits;
    const auto digit_of = [](Key key, int digit) {
      const auto descending = ~(static_cast<OrderKey<Real>>(key) ^ kSignBit<Real>);
      return descending >> (digit * kDigitBits) & (kValues - 1);
    };
    int64_t next[kDigits][kValues] = {};
    for (int64_t i = 0; i < count; ++i) {
      for (int digit = 0; digit < kDigits; ++digit) ++next[digit][digit_of(keys_[0][i], digit)];
    }
    std::iota(orders_[0], orders_[0] + count, 0);
    for (int digit = 0; digit < kDigits; ++digit) {
      const Key* const keys = keys_[0];
      const int64_t* const order = orders_[0];
      if (next[digit][digit_of(keys[0], digit)] == count) continue;
      std::exclusive_scan(next[digit], next[digit] + kValues, next[digit], int64_t{0});
      Key* const sorted_keys = keys_[1];
      int64_t* const sorted_order = orders_[1];
      for (int64_t i = 0; i < count; ++i) {
        const int64_t place = next[digit][digit_of(keys[i], digit)]++;
        sorted_keys[place] = keys[i];
        sorted_order[place] = order[i];
      }
      std::swap(keys_[0], keys_[1]);
      std::swap(orders_[0], orders_[1]);
    }
    return orders_[0];
  }

  Key* keys_[2];
  int64_t* orders_[2];
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
