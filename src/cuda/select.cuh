// A block finds the largest elements of a row without sorting it. Every thread of the block calls
// each function here. All sums are of integers, so no result depends on the block's size.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/pack.cuh"
#include "cuda/team.cuh"
#include "math/order.h"

namespace logitkit::cuda {

// Enough for every GPU's multiprocessors, twice over. It bounds the blocks' scratch memory.
inline constexpr int64_t kMostRowBlocks = 512;

// A power of two, of whole warps.
inline int row_threads(int64_t size, int most) {
  return static_cast<int>(std::bit_floor(static_cast<uint64_t>(std::clamp<int64_t>(size / 32, kWarp, most))));
}

// Calls `visit(value, index)` for this lane's share of elements [begin, end), in order.
template <class T, class Visitor>
__device__ void for_each_element(const Row<const T>& row, int64_t begin, int64_t end, int lane,
                                 int lanes, const Visitor& visit) {
  constexpr int kInFlight = 2;
  const int step = lanes * kPack<T>;
  for (int64_t first = begin + lane * kPack<T>; first < end; first += kInFlight * step) {
    Pack<T> packs[kInFlight];
    load_packs(row, first, step, T{}, packs);
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) {
        const int64_t index = first + (k * step + j);
        if (index < end) visit(widen(packs[k].of[j]), index);
      }
    }
  }
}

// The same for this thread's share of the whole row.
template <class T, class Visitor>
__device__ void for_each_element(const Row<const T>& row, const Visitor& visit) {
  for_each_element(row, 0, row.size, static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x),
                   visit);
}

template <class T, class Combine>
__device__ T block_reduce(const T& value, const Combine& combine) {
  __shared__ T of_warp[kWarp];
  const Team warp = Team::of(kWarp);
  const T own = warp.reduce(value, combine);
  if (warp.lane == 0) of_warp[threadIdx.x / kWarp] = own;
  __syncthreads();
  const int warps = static_cast<int>(blockDim.x) / kWarp;
  const T all = Team::of(warps).reduce(of_warp[warp.lane % warps], combine);
  __syncthreads();  // Before a later call overwrites the array.
  return all;
}

// Where `target` falls when the threads' amounts are laid end to end.
struct Landing {
  int thread;
  uint64_t within;  // The target, less the amounts before that thread's.
  uint64_t amount;  // That thread's.
  uint64_t total;
};

// `target_of(total)` is below the total.
template <class TargetOf>
__device__ Landing block_landing(uint64_t amount, const TargetOf& target_of) {
  __shared__ uint64_t of_warp[kWarp];
  __shared__ Landing landing;
  const int lane = static_cast<int>(threadIdx.x) % kWarp;
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  unsigned long long running = amount;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const unsigned long long earlier = __shfl_up_sync(~0U, running, distance);
    if (lane >= distance) running += earlier;
  }
  if (lane == kWarp - 1) of_warp[warp] = running;
  __syncthreads();
  uint64_t before = running - amount;
  uint64_t total = 0;
  for (int other = 0; other < static_cast<int>(blockDim.x) / kWarp; ++other) {
    if (other < warp) before += of_warp[other];
    total += of_warp[other];
  }
  const uint64_t within = target_of(total) - before;
  if (within < amount) landing = {static_cast<int>(threadIdx.x), within, amount, total};
  __syncthreads();
  return landing;
}

// The first index at which the running sum of `amount_of(value, index)` exceeds
// `target_of(total)`. Each round gives every warp a part of the range, and keeps one part.
template <class T, class AmountOf, class TargetOf>
__device__ int64_t locate(const Row<const T>& row, const AmountOf& amount_of,
                          const TargetOf& target_of) {
  const Team warp = Team::of(kWarp);
  const int threads = static_cast<int>(blockDim.x);
  int64_t begin = 0;
  int64_t end = row.size;
  uint64_t target = 0;
  for (bool is_first = true; end - begin > 1; is_first = false) {
    // A block of one warp, or a short range, goes on with a part for each thread.
    const bool by_warp = threads > kWarp && end - begin > int64_t{kPack<T>} * threads;
    const int lanes = by_warp ? kWarp : 1;
    const int64_t share = ceil_div(end - begin, threads / lanes);
    const int64_t part = share > kPack<T> ? ceil_div(share, kPack<T>) * kPack<T> : share;
    const int64_t first = begin + static_cast<int>(threadIdx.x) / lanes * part;
    uint64_t amount = 0;
    for_each_element(row, first, first + part < end ? first + part : end, warp.lane % lanes, lanes,
                     [&](auto value, int64_t index) { amount += amount_of(value, index); });
    if (by_warp) amount = warp.sum(amount);
    const Landing landing =
        block_landing(warp.lane % lanes == 0 ? amount : 0,
                      [&](uint64_t total) { return is_first ? target_of(total) : target; });
    target = landing.within;
    begin += landing.thread / lanes * part;
    end = begin + part < end ? begin + part : end;
  }
  return begin;
}

// A bin for each thread. Its halves are apart because shared memory adds only 32 bits natively.
struct Histogram {
  unsigned low[kMostBlockThreads];
  unsigned high[kMostBlockThreads];

  static __device__ Histogram& shared() {
    __shared__ Histogram histogram;
    return histogram;
  }

  __device__ void add(unsigned bin, uint64_t amount) {
    const auto part = static_cast<unsigned>(amount);
    const unsigned carry = atomicAdd(low + bin, part) > ~part ? 1 : 0;
    const unsigned rest = static_cast<unsigned>(amount >> 32) + carry;
    if (rest != 0) atomicAdd(high + bin, rest);
  }
};

// Where a sum over the elements, from the largest down, reaches what was needed.
template <class Real>
struct Threshold {
  OrderKey<Real> key;
  uint64_t missing;  // What the elements with that key must still supply: at least 1.
  uint64_t tied;     // What they have.
};

// Settles the key from its highest bits down, a histogram at a time. `for_each(visit)` calls
// `visit(value, index)` for this thread's elements, whose keys lie in [low, high].
// `need_of(total)` is in [1, total].
template <class Real, class ForEach, class AmountOf, class NeedOf>
__device__ Threshold<Real> find_threshold(const ForEach& for_each, OrderKey<Real> low,
                                          OrderKey<Real> high, const AmountOf& amount_of,
                                          const NeedOf& need_of) {
  using Key = OrderKey<Real>;
  Histogram& histogram = Histogram::shared();
  uint64_t target = 0;
  for (bool is_first = true;; is_first = false) {
    int shift = 0;
    while ((high - low) >> shift >= blockDim.x) ++shift;
    histogram.low[threadIdx.x] = histogram.high[threadIdx.x] = 0;
    __syncthreads();
    for_each([&](Real value, int64_t index) {
      const Key key = order_key(value);
      if (key < low || key > high) return;
      const uint64_t amount = amount_of(value, index);
      if (amount != 0) histogram.add(static_cast<unsigned>((high - key) >> shift), amount);
    });
    __syncthreads();
    const Landing landing =
        block_landing(uint64_t{histogram.high[threadIdx.x]} << 32 | histogram.low[threadIdx.x],
                      [&](uint64_t total) { return is_first ? need_of(total) - 1 : target; });
    target = landing.within;
    high -= static_cast<Key>(landing.thread) << shift;
    if (shift == 0) return {high, target + 1, landing.amount};
    const Key width = (Key{1} << shift) - 1;
    if (high - low > width) low = high - width;
  }
}

// The k-th largest key of those in [low, high].
template <class Real, class ForEach>
__device__ Threshold<Real> kth_largest(const ForEach& for_each, OrderKey<Real> low,
                                       OrderKey<Real> high, int64_t k) {
  return find_threshold<Real>(
      for_each, low, high, [](Real, int64_t) { return uint64_t{1}; },
      [k](uint64_t total) { return total < static_cast<uint64_t>(k) ? total : k; });
}

// A floor for the keys of a row's k largest: the k-th largest of the threads' own maxima. With
// fewer maxima than that, it is `low`. A thread that has no element passes the key 0.
template <class Real>
__device__ OrderKey<Real> floor_of_largest(OrderKey<Real> own_max, OrderKey<Real> low,
                                           OrderKey<Real> high, int64_t k) {
  if (__syncthreads_count(own_max >= low) < k) return low;
  const auto own = [&](const auto& visit) {
    if (own_max >= low) visit(value_of_key<Real>(own_max), 0);
  };
  return kth_largest<Real>(own, low, high, k).key;
}

// The index of the last element with the threshold's key that is needed, if each supplies `each`.
template <class T, class Real = RealOf<T>>
__device__ int64_t last_tie(const Row<const T>& row, const Threshold<Real>& found, uint64_t each) {
  const uint64_t before = (found.missing - 1) / each;
  if ((before + 1) * each >= found.tied) return INT64_MAX;
  return locate(
      row, [&](Real value, int64_t) { return uint64_t{order_key(value) == found.key}; },
      [&](uint64_t) { return before; });
}

}  // namespace logitkit::cuda
