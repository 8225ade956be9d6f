// Cuts rows into spans, each of which is the work of one LaneGroup.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "backends/cuda/lane_group.cuh"
#include "backends/cuda/pack.cuh"

namespace logitkit::cuda {

// The cut depends only on a row's length and layout, so a row's bits do not depend on its batch.
struct Spans {
  // 8 KiB. A lane then sums at most 128 elements, which float does accurately, and the shared
  // memory of a multiprocessor holds a span for each of two dozen warps.
  static constexpr int kSpanPacks = 512;
  // In elements, for a strided row. One thread walks it while its neighbours walk the next rows.
  static constexpr int64_t kStridedSpan = 128;

  int64_t rows;
  int64_t size;    // Of a row.
  int64_t length;  // Of a span.
  int64_t count;   // Of spans in a row: at least 1.
  int group_size;
  bool by_row;  // Whether a row's elements lie closer together in memory than the rows do.

  template <class T>
  static Spans of(int64_t rows, int64_t size, bool axis_is_inner) {
    const int64_t length = axis_is_inner ? kSpanPacks * kPack<T> : kStridedSpan;
    // A lane takes two to four packs of a narrow row, so that merging the lanes costs little.
    const auto lanes = static_cast<uint64_t>(std::clamp<int64_t>(size / kPack<T> / 2, 1, kWarp));
    return {rows,
            size,
            length,
            std::max<int64_t>(1, ceil_div(size, length)),
            axis_is_inner ? static_cast<int>(std::bit_floor(lanes)) : 1,
            axis_is_inner};
  }

  // An item is one span of one row, numbered so that neighbouring items are neighbours in memory.
  LK_HOST_DEVICE int64_t items() const { return rows * count; }
  __device__ int64_t row(int64_t item) const { return by_row ? item / count : item % rows; }
  __device__ int64_t index(int64_t item) const { return by_row ? item % count : item / rows; }
  __device__ int64_t begin(int64_t item) const { return index(item) * length; }
  __device__ int64_t end(int64_t first) const {
    return first + length < size ? first + length : size;
  }
  __device__ int64_t first_item(int64_t of_row) const { return of_row * (by_row ? count : 1); }
  __device__ int64_t item_stride() const { return by_row ? 1 : rows; }
};

}  // namespace logitkit::cuda
