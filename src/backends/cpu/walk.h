// Tiles: the positions of a layout, taken a few hundred at a time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/layout.h"

namespace logitkit::cpu {

// A run of this many floats is long enough for memory to deliver it at speed.
inline constexpr int64_t kTilePositions = 256;
// With its place and length a Run then fills a cache line.
inline constexpr int kMostOperands = 6;

// Positions of a tile that lie one stride apart in every tensor.
struct Run {
  int64_t at;  // In the tile.
  int64_t length;
  Offsets<kMostOperands> offsets;
};

// Up to kTilePositions neighbouring positions of a layout. A position is the start of a row.
struct TilePositions {
  Run run_list[kTilePositions];
  int64_t strides[kMostOperands];
  int64_t num_runs;
  int64_t first;
  int64_t size;

  template <int N>
  void locate(const Layout<N>& layout, int64_t index, int64_t tile_size) {
    static_assert(N <= kMostOperands);
    first = index * tile_size;
    size = std::min(tile_size, layout.count - first);
    for (int i = 0; i < kMostOperands; ++i) strides[i] = i < N ? layout.inner_stride(i) : 0;
    Run* run = run_list;
    for_each_rectangle(layout, first, first + size, [&](const Rectangle<N> piece) {
      for (int64_t row = 0, at = piece.index - first; row < piece.rows; ++row, ++run) {
        run->at = at + row * piece.length;
        run->length = piece.length;
        for (int i = 0; i < kMostOperands; ++i)
          run->offsets.of[i] = i < N ? piece.offset(i, row, 0) : 0;
      }
    });
    num_runs = run - run_list;
  }

  std::span<const Run> runs() const { return {run_list, static_cast<size_t>(num_runs)}; }

  // Up to `length` positions of a run, from its position `i` on.
  Run part_of(const Run& run, int64_t i, int64_t length) const {
    return {run.at + i, std::min(length, run.length - i), offsets<kMostOperands>(run, i)};
  }

  // Of position `i` of a run.
  template <int N>
  Offsets<N> offsets(const Run& run, int64_t i) const {
    Offsets<N> at;
    for (int j = 0; j < N; ++j) at.of[j] = run.offsets[j] + i * strides[j];
    return at;
  }
};

}  // namespace logitkit::cpu
