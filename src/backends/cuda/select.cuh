// Radix selection: a ThreadGroup finds the largest elements of a row without sorting it. A key is
// an integer that orders as its value does (rules/order.h). Every thread of the group calls each
// function that takes the group.
#pragma once

#include <cstdint>

#include "backends/cuda/pack.cuh"
#include "backends/cuda/thread_group.cuh"
#include "rules/order.h"

namespace logitkit::cuda {

// Bounds the scratch memory of a grid. It is more than twice any GPU's number of multiprocessors.
inline constexpr int64_t kMostRowGroups = 512;

// Calls `visit(value, index)` for this lane's share of elements [begin, end), in order.
template <class T, class Visitor>
__device__ void for_each_element(const Row<const T>& row, int64_t begin, int64_t end, int lane,
                                 int lanes, const Visitor& visit) {
  constexpr int kInFlight = 2;
  constexpr int kPiece = 1 << 29;  // Indices within a piece fit in 32 bits.
  const int step = lanes * kPack<T>;
#pragma unroll 1
  for (int64_t origin = begin; origin < end; origin += kPiece) {
    const Window<const T> window = row.window(origin);
    const auto length = static_cast<int>(end - origin < kPiece ? end - origin : kPiece);
#pragma unroll 1
    for (int first = lane * kPack<T>; first < length; first += kInFlight * step) {
      Pack<T> packs[kInFlight];
      load_packs(window, first, step, T{}, packs);
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        RealOf<T> values[kPack<T>];
        widen_pack(packs[k], values);
#pragma unroll
        for (int j = 0; j < kPack<T>; ++j) {
          if (const int at = first + k * step + j; at < length) visit(values[j], origin + at);
        }
      }
    }
  }
}

// The same for this thread's share of the whole row.
template <class T, class Visitor>
__device__ void for_each_element(const ThreadGroup& group, const Row<const T>& row,
                                 const Visitor& visit) {
  for_each_element(row, 0, row.size, group.thread(), group.threads(), visit);
}

// The first index at which the prefix sum of `amount_of(value, index)` exceeds `target_of(total)`.
// In each round every warp sums one part of the range, and the part with the target goes on.
template <class T, class AmountOf, class TargetOf>
__device__ int64_t locate(ThreadGroup group, const Row<const T>& row, const AmountOf& amount_of,
                          const TargetOf& target_of) {
  const LaneGroup warp = LaneGroup::of(kWarp);
  int64_t begin = 0;
  int64_t end = row.size;
  uint64_t target = 0;
  for (bool is_first = true; end - begin > 1; is_first = false) {
    // A short range is quicker for each block to search by itself than to share.
    if (end - begin <= int64_t{kPack<T>} * blockDim.x) group = ThreadGroup::block();
    const int threads = group.threads();
    // With a single warp or a short range, each thread sums a part of its own.
    const bool by_warp = threads > kWarp && end - begin > int64_t{kPack<T>} * threads;
    const int lanes = by_warp ? kWarp : 1;
    const int64_t share = ceil_div(end - begin, threads / lanes);
    const int64_t part = share > kPack<T> ? ceil_div(share, kPack<T>) * kPack<T> : share;
    const int64_t first = begin + group.thread() / lanes * part;
    uint64_t amount = 0;
    for_each_element(row, first, first + part < end ? first + part : end, warp.lane % lanes, lanes,
                     [&](auto value, int64_t index) { amount += amount_of(value, index); });
    if (by_warp) amount = warp.sum(amount);
    const Landing landing = group.landing(warp.lane % lanes == 0 ? amount : 0, [&](uint64_t total) {
      return is_first ? target_of(total) : target;
    });
    target = landing.within;
    begin += landing.thread / lanes * part;
    end = begin + part < end ? begin + part : end;
  }
  return begin;
}

// The key at which the sum of the amounts, from the largest element down, reaches a needed total.
template <class Real>
struct Threshold {
  OrderKey<Real> key;
  uint64_t missing;  // The part of that total that the elements with this key supply: at least 1.
  uint64_t tied;     // The sum of their amounts.
};

// The keys [low, high] that a threshold is known to lie in.
template <class Real>
struct KeyRange {
  OrderKey<Real> low;
  OrderKey<Real> high;
};

// Narrows `range` with one histogram in each pass. `for_each(visit)` calls `visit(value, index)`
// for this thread's elements, of which those outside the range do not count. `need_of(total)` is
// the needed total, in [1, total]. If a bin's amounts sum to at most `slack`, the search stops
// early and returns that bin's lowest key.
template <class Real, class ForEach, class AmountOf, class NeedOf>
__device__ Threshold<Real> find_threshold(const ThreadGroup& group, const ForEach& for_each,
                                          KeyRange<Real> range, const AmountOf& amount_of,
                                          const NeedOf& need_of, uint64_t slack = 0) {
  using Key = OrderKey<Real>;
  // Keys are spaced like logarithms, so nearly all of a range that includes 0 is of tiny numbers.
  // The first histogram therefore covers only the 8 octaves below the peak, and its last bin takes
  // the rest.
  constexpr Key kFirstWindow = Key{8} << (sizeof(Real) == 8 ? 52 : 23);
  const unsigned last_bin = blockDim.x - 1;
  uint64_t target = 0;
  for (bool is_first = true;; is_first = false) {
    const Key width = range.high - range.low;
    const Key window = is_first && width >= kFirstWindow ? kFirstWindow - 1 : width;
    int shift = 0;
    while (window >> shift > last_bin) ++shift;
    const uint64_t in_own_bin = group.histogram([&](Histogram& histogram) {
      uint64_t in_last_bin = 0;  // Kept in a register, since all threads would contend for it.
      for_each([&](Real value, int64_t index) {
        const Key depth = range.high - order_key(value);
        if (depth > width) return;
        const uint64_t amount = amount_of(value, index);
        if (depth >> shift >= last_bin) {
          in_last_bin += amount;
        } else if (amount != 0) {
          histogram.add(static_cast<unsigned>(depth >> shift), amount);
        }
      });
      in_last_bin = LaneGroup::of(kWarp).sum(in_last_bin);
      if (threadIdx.x % kWarp == 0) histogram.add(last_bin, in_last_bin);
    });
    const Landing landing = ThreadGroup::block().landing(
        in_own_bin, [&](uint64_t total) { return is_first ? need_of(total) - 1 : target; });
    target = landing.within;
    range.high -= static_cast<Key>(landing.thread) << shift;
    const Key bin_width = (Key{1} << shift) - 1;
    if (landing.thread != static_cast<int>(last_bin) && range.high - range.low > bin_width) {
      range.low = range.high - bin_width;
    }
    if (range.low == range.high || landing.amount <= slack) {
      return {range.low, target + 1, landing.amount};
    }
  }
}

// The k-th largest key of those in the range.
template <class Real, class ForEach>
__device__ Threshold<Real> kth_largest(const ThreadGroup& group, const ForEach& for_each,
                                       const KeyRange<Real>& range, int64_t k, uint64_t slack = 0) {
  return find_threshold<Real>(
      group, for_each, range, [](Real, int64_t) { return uint64_t{1}; },
      [k](uint64_t total) { return total < static_cast<uint64_t>(k) ? total : k; }, slack);
}

// A lower bound on the keys of a row's k largest: about the k-th largest of the threads' own
// maxima, or range.low if there are fewer than k threads. A thread that has no element passes the
// key 0.
template <class Real>
__device__ OrderKey<Real> floor_of_largest(const ThreadGroup& group, OrderKey<Real> own_max,
                                           const KeyRange<Real>& range, int64_t k) {
  // A thread without a maximum in the range counts as one at its low end.
  const auto own = [&](const auto& visit) {
    visit(value_of_key<Real>(own_max > range.low ? own_max : range.low), 0);
  };
  if (k > group.threads()) return range.low;
  return kth_largest<Real>(group, own, range, k, k / 8 + 2).key;
}

// Ties at a threshold are taken in order, and each has the amount `each`. Returns the index of the
// last that is needed, or INT64_MAX if all are.
template <class T, class Real = RealOf<T>>
__device__ int64_t last_tie(const ThreadGroup& group, const Row<const T>& row,
                            const Threshold<Real>& found, uint64_t each) {
  const uint64_t before = (found.missing - 1) / each;
  if ((before + 1) * each >= found.tied) return INT64_MAX;
  return locate(
      group, row, [&](Real value, int64_t) { return uint64_t{order_key(value) == found.key}; },
      [&](uint64_t) { return before; });
}

}  // namespace logitkit::cuda
