// Stream compaction by a mask. Each warp owns one tile and counts its selected elements. After a
// prefix sum of the counts, ballots give each selected element its place in the list.
#include "core/runtime.h"
#include "problems/masked_select.h"

#include <algorithm>

#include "backends/cuda/lane_group.cuh"
#include "backends/cuda/scan.cuh"
#include "backends/cuda/words.cuh"

namespace logitkit::cuda {
namespace {

// Elements that a lane loads before it stores any.
constexpr int kInFlight = 8;
// One 128-bit load of the mask for each lane.
constexpr int64_t kSmallestTile = kWarp * sizeof(uint4);
// Enough warps to fill a GPU, and few enough counts for one block to sum.
constexpr int64_t kMostTiles = 16384;

__device__ int64_t tile_end(const CountedMask& counted, int64_t tile) {
  const int64_t end = (tile + 1) * counted.tile_size;
  return end < counted.layout.count ? end : counted.layout.count;
}

// Most masks fold to one axis, which needs no division.
__device__ Offsets<2> offsets_of(const Layout<2>& layout, int64_t index) {
  if (layout.rank > 1) return layout.offsets(index);
  return {{index * layout.strides[0][kMask], index * layout.strides[0][kMasked]}};
}

// Adding 0x7F to a byte's low seven bits carries into the eighth unless they are all 0.
__device__ int nonzero_bytes(unsigned word) {
  return __popc((((word & 0x7F7F7F7FU) + 0x7F7F7F7FU) | word) & 0x80808080U);
}

__global__ void __launch_bounds__(kBlockThreads)
    count_tiles(const __grid_constant__ CountedMask counted) {
  const Layout<2>& layout = counted.layout;
  const int64_t tile = grid_warp();
  if (tile >= counted.num_tiles) return;
  const int64_t end = tile_end(counted, tile);
  int64_t first = tile * counted.tile_size;
  int64_t selected = 0;
  if (layout.rank == 1 && layout.inner_stride(kMask) == 1 &&
      reinterpret_cast<uintptr_t>(counted.mask.address()) % sizeof(uint4) == 0) {
#pragma unroll 4
    for (; first + kSmallestTile <= end; first += kSmallestTile) {
      const uint4 bytes = reinterpret_cast<const uint4*>(counted.mask + first)[warp_lane()];
      selected += nonzero_bytes(bytes.x) + nonzero_bytes(bytes.y) + nonzero_bytes(bytes.z) +
                  nonzero_bytes(bytes.w);
    }
  }
  for (int64_t i = first + warp_lane(); i < end; i += kWarp) {
    selected += counted.mask[offsets_of(layout, i)[kMask]] != 0 ? 1 : 0;
  }
  selected = LaneGroup::of(kWarp).sum(selected);
  if (warp_lane() == 0) counted.before[tile] = selected;
}

// The prefix sum, on one block. Each warp totals its share of the counts, and then scans that
// share, starting from the total of the earlier shares.
__global__ void __launch_bounds__(kMostBlockThreads)
    sum_counts(const __grid_constant__ CountedMask counted) {
  __shared__ int64_t totals[kMostBlockThreads / kWarp];
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  const int warps = static_cast<int>(blockDim.x) / kWarp;
  const int64_t share = ceil_div(counted.num_tiles, warps);
  const int64_t first = warp * share < counted.num_tiles ? warp * share : counted.num_tiles;
  const int64_t size = counted.num_tiles - first < share ? counted.num_tiles - first : share;
  int64_t* counts = counted.before + first;
  int64_t total = 0;
  for (int64_t i = warp_lane(); i < size; i += kWarp) total += counts[i];
  total = LaneGroup::of(kWarp).sum(total);
  if (warp_lane() == 0) totals[warp] = total;
  __syncthreads();
  const int64_t start = LaneGroup::of(kWarp).sum(warp_lane() < warp ? totals[warp_lane()] : 0);
  const int64_t through = warp_scan(counts, size, start, counts);
  if (threadIdx.x == blockDim.x - 1) counted.before[counted.num_tiles] = through;
}

// A complex element that is aligned only to its real type is moved as two words, in two launches.
struct Arguments {
  MaskProblem problem;
  int first_byte;
};

template <MaskMove kMove, class Word>
__global__ void __launch_bounds__(kBlockThreads, kFewestResidentBlocks)
    move_tiles(const __grid_constant__ Arguments args) {
  const MaskProblem& problem = args.problem;
  const CountedMask& counted = problem.counted;
  if (grid_thread() == 0 && problem.faults.block != nullptr) {
    const int64_t total = counted.before[counted.num_tiles];
    if (total != problem.list_size) problem.faults.report(0, total);
  }
  const int64_t tile = grid_warp();
  if (tile >= counted.num_tiles) return;
  const auto from = [&](int64_t offset) {
    return static_cast<const char*>(problem.from) +
           (offset * problem.element_bytes + args.first_byte);
  };
  const auto to = [&](int64_t offset) {
    return static_cast<char*>(problem.to) + (offset * problem.element_bytes + args.first_byte);
  };
  const int64_t end = tile_end(counted, tile);
  int64_t next = counted.before[tile];
  for (int64_t first = tile * counted.tile_size; first < end; first += kInFlight * kWarp) {
    int64_t offsets[kInFlight] = {};
    uint8_t bytes[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int64_t i = first + (k * kWarp + warp_lane());
      if (i >= end) continue;
      const Offsets<2> at = offsets_of(counted.layout, i);
      offsets[k] = at[kMasked];
      bytes[k] = counted.mask[at[kMask]];
    }
    int64_t places[kInFlight];  // In the list, or -1.
    Word words[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const unsigned votes = __ballot_sync(kWholeWarp, bytes[k] != 0);
      const int64_t place = next + votes_before(votes);
      next += __popc(votes);
      places[k] = bytes[k] != 0 && place < problem.list_size ? place : -1;
      if (places[k] < 0) continue;
      if constexpr (kMove == MaskMove::kPackOffsets) {
        words[k] = static_cast<Word>(offsets[k]);
      } else {
        words[k] = load_word<Word>(
            from(kMove == MaskMove::kPack ? offsets[k] : place * problem.list_stride));
      }
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if constexpr (kMove == MaskMove::kUnpack) {
        if (first + (k * kWarp + warp_lane()) < end) store_word(to(offsets[k]), words[k]);
      } else {
        if (places[k] >= 0) store_word(to(places[k] * problem.list_stride), words[k]);
      }
    }
  }
}

}  // namespace

CountedMask count_mask(Runtime& runtime, const MaskCountProblem& problem) {
  const auto& [mask, layout] = problem;
  const int64_t tile_size =
      kSmallestTile * std::max<int64_t>(ceil_div(layout.count, kMostTiles * kSmallestTile), 1);
  const int64_t tiles = ceil_div(layout.count, tile_size);
  const CountedMask counted{mask, layout, tile_size, tiles,
                            runtime.workspace.reserve<int64_t>(tiles + 1)};
  launch(runtime, count_tiles, blocks_for(tiles * kWarp), kBlockThreads, counted);
  const int64_t warps =
      std::clamp<int64_t>(ceil_div(tiles, kBlockThreads), 1, kMostBlockThreads / kWarp);
  launch(runtime, sum_counts, 1, static_cast<int>(warps) * kWarp, counted);
  return counted;
}

void move_masked(Runtime& runtime, const MaskProblem& problem) {
  const int64_t blocks = blocks_for(problem.counted.num_tiles * kWarp);
  if (problem.move == MaskMove::kPackOffsets) {
    return launch(runtime, move_tiles<MaskMove::kPackOffsets, int64_t>, blocks, kBlockThreads,
                  Arguments{problem, 0});
  }
  const int word_bytes = Alignment()
                             .see(problem.element_bytes)
                             .see_address(problem.from)
                             .see_address(problem.to)
                             .bytes();
  visit_word(word_bytes, [&](auto word) {
    using Word = decltype(word);
    const auto kernel = problem.move == MaskMove::kPack ? move_tiles<MaskMove::kPack, Word>
                                                        : move_tiles<MaskMove::kUnpack, Word>;
    for (int byte = 0; byte < problem.element_bytes; byte += word_bytes) {
      launch(runtime, kernel, blocks, kBlockThreads, Arguments{problem, byte});
    }
  });
}

}  // namespace logitkit::cuda
