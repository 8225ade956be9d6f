// Walks a layout in pieces that are large even where its last axis is short.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/layout.h"

namespace logitkit::cpu {

// `rows` runs of `length` elements: a rectangle in a layout's last two axes.
template <int N>
struct Rectangle {
  int64_t index;
  int64_t rows;
  int64_t length;
  Offsets<N> first;
  Offsets<N> down;   // From one run to the next.
  Offsets<N> along;  // From one element of a run to the next.

  int64_t offset(int operand, int64_t row, int64_t i) const {
    return first[operand] + row * down[operand] + i * along[operand];
  }
  Offsets<N> offsets(int64_t row, int64_t i) const {
    Offsets<N> at;
    for (int operand = 0; operand < N; ++operand) at.of[operand] = offset(operand, row, i);
    return at;
  }
};

// Calls `visit(rectangle)` for the pieces of [begin, end), in order.
template <int N, class Visitor>
void for_each_rectangle(const Layout<N>& layout, int64_t begin, int64_t end, Visitor&& visit) {
  Rectangle<N> piece{.index = begin, .rows = 1, .length = end - begin};
  const int outer = std::max(layout.rank - 2, 0);
  for (int i = 0; i < N; ++i) {
    piece.down.of[i] = layout.strides[outer][i];
    piece.along.of[i] = layout.inner_stride(i);
  }
  for (const int64_t width = layout.inner_size(); piece.index < end;) {
    if (layout.rank > 1) {
      const int64_t left = end - piece.index;
      const int64_t rows_left = layout.shape[outer] - piece.index / width % layout.shape[outer];
      piece.length = std::min(width - piece.index % width, left);
      piece.rows = piece.length == width ? std::min(left / width, rows_left) : 1;
    }
    piece.first = layout.offsets(piece.index);
    visit(static_cast<const Rectangle<N>&>(piece));
    piece.index += piece.rows * piece.length;
  }
}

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
        for (int i = 0; i < kMostOperands; ++i) run->offsets.of[i] = i < N ? piece.offset(i, row, 0) : 0;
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
