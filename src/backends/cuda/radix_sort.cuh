// A stable radix sort of keys with values, from the lowest byte up. Each warp owns one tile of the
// list. It counts the tile's digits, and after a prefix sum moves its entries in order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/scan.cuh"
#include "backends/cuda/scratch.h"

namespace logitkit::cuda {

struct KeyedList {
  int64_t* keys;  // None is negative.
  int64_t* values;
  int64_t size;

  static KeyedList take(Scratch& scratch, int64_t size) {
    return {scratch.take<int64_t>(size), scratch.take<int64_t>(size), size};
  }
};

namespace radix {

inline constexpr int kBits = 8;
inline constexpr int kDigits = 1 << kBits;
inline constexpr int64_t kSmallestTile = 256;
// Enough warps to fill a GPU. More would only lengthen the table of counts.
inline constexpr int64_t kMostTiles = 4096;

struct Pass {
  KeyedList from;
  KeyedList to;
  int shift;
  int64_t tile_size;
  int64_t num_tiles;
  int64_t* counts;  // For each digit and tile. scan_tiles replaces them by their prefix sums.
  int64_t* totals;  // For each digit.

  static Pass first(Scratch& scratch, const KeyedList& list) {
    const int64_t tile_size =
        std::max(kSmallestTile, ceil_div(list.size, kMostTiles * kWarp) * kWarp);
    const int64_t tiles = ceil_div(list.size, tile_size);
    Pass pass{list, KeyedList::take(scratch, list.size), 0, tile_size, tiles};
    pass.counts = scratch.take<int64_t>(kDigits * tiles);
    // A lone tile's counts are the totals.
    pass.totals = tiles > 1 ? scratch.take<int64_t>(kDigits) : pass.counts;
    return pass;
  }

  __device__ int digit(int64_t key) const { return static_cast<int>(key >> shift) & (kDigits - 1); }
  __device__ int64_t tile_end(int64_t tile) const {
    return (tile + 1) * tile_size < from.size ? (tile + 1) * tile_size : from.size;
  }
};

// The kernels are templates so that they can be defined in a header.
template <int = 0>
__global__ void __launch_bounds__(kBlockThreads) count_digits(const __grid_constant__ Pass pass) {
  __shared__ unsigned of_warp[kWarpsInBlock][kDigits];
  const int64_t tile = grid_warp();
  if (tile >= pass.num_tiles) return;
  unsigned* counts = of_warp[threadIdx.x / kWarp];
  for (int digit = warp_lane(); digit < kDigits; digit += kWarp) counts[digit] = 0;
  __syncwarp();
  for (int64_t i = tile * pass.tile_size + warp_lane(); i < pass.tile_end(tile); i += kWarp) {
    atomicAdd(&counts[pass.digit(pass.from.keys[i])], 1U);
  }
  __syncwarp();
  for (int digit = warp_lane(); digit < kDigits; digit += kWarp) {
    pass.counts[digit * pass.num_tiles + tile] = counts[digit];
  }
}

// Each warp scans one digit's counts.
template <int = 0>
__global__ void __launch_bounds__(kBlockThreads) scan_tiles(const __grid_constant__ Pass pass) {
  int64_t* counts = pass.counts + grid_warp() * pass.num_tiles;
  const int64_t total = warp_scan(counts, pass.num_tiles, 0, counts);
  if (warp_lane() == 0) pass.totals[grid_warp()] = total;
}

template <int = 0>
__global__ void __launch_bounds__(kBlockThreads) place_entries(const __grid_constant__ Pass pass) {
  __shared__ int64_t of_warp[kWarpsInBlock][kDigits];
  const int64_t tile = grid_warp();
  if (tile >= pass.num_tiles) return;
  int64_t* next = of_warp[threadIdx.x / kWarp];
  warp_scan(pass.totals, kDigits, 0, next);
  __syncwarp();
  for (int digit = warp_lane(); digit < kDigits && pass.num_tiles > 1; digit += kWarp) {
    next[digit] += pass.counts[digit * pass.num_tiles + tile];
  }
  const int64_t end = pass.tile_end(tile);
  for (int64_t first = tile * pass.tile_size; first < end; first += kWarp) {
    const int64_t i = first + warp_lane();
    const int64_t key = i < end ? pass.from.keys[i] : 0;
    const int64_t value = i < end ? pass.from.values[i] : 0;
    const int digit = pass.digit(key);
    unsigned alike = __ballot_sync(kWholeWarp, i < end);
#pragma unroll
    for (int bit = 0; bit < kBits; ++bit) {
      const unsigned ones = __ballot_sync(kWholeWarp, digit >> bit & 1);
      alike &= (digit >> bit & 1) != 0 ? ones : ~ones;
    }
    __syncwarp();
    const int64_t place = next[digit] + votes_before(alike);
    __syncwarp();
    if (i >= end) continue;
    if (votes_before(alike) == 0) next[digit] += __popc(alike);
    pass.to.keys[place] = key;
    pass.to.values[place] = value;
  }
}

}  // namespace radix

// Returns the sorted list, which is `pass.from` or `pass.to`.
inline KeyedList radix_sort(Runtime& runtime, radix::Pass pass, int64_t largest_key) {
  const int64_t tiles = pass.num_tiles;
  const int64_t blocks = ceil_div(tiles, kWarpsInBlock);
  for (; pass.shift < 64 && largest_key >> pass.shift != 0; pass.shift += radix::kBits) {
    launch(runtime, radix::count_digits<>, blocks, kBlockThreads, pass);
    if (tiles > 1) {
      launch(runtime, radix::scan_tiles<>, radix::kDigits / kWarpsInBlock, kBlockThreads, pass);
    }
    launch(runtime, radix::place_entries<>, blocks, kBlockThreads, pass);
    std::swap(pass.from, pass.to);
  }
  return pass.from;
}

}  // namespace logitkit::cuda
