// Shares rows among teams, a span of a row to each.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "backends/cuda/pack.cuh"
#include "backends/cuda/team.cuh"

namespace logitkit::cuda {

// It depends on the row's length and layout alone, so a row's bits do not depend on its batch.
struct Spans {
  // Of a row that lies together: 8 KiB. A lane sums at most 128 elements of it, which float does
  // accurately, and a multiprocessor's shared memory holds a span for each of two dozen warps.
  static constexpr int kDensePacks = 512;
  // Of a strided row, which one thread walks while its neighbours walk the next rows.
  static constexpr int64_t kStridedSpan = 128;

  int64_t rows;
  int64_t size;
  int64_t length;
  int64_t count;  // In a row: at least 1.
  int team_size;
  bool by_row;

  template <class T>
  static Spans of(int64_t rows, int64_t size, bool axis_is_inner) {
    const int64_t length = axis_is_inner ? kDensePacks * kPack<T> : kStridedSpan;
    // A lane takes two to four packs of a narrow row, so that joining the team costs little.
    const auto lanes = static_cast<uint64_t>(std::clamp<int64_t>(size / kPack<T> / 2, 1, kWarp));
    return {rows,
            size,
            length,
            std::max<int64_t>(1, ceil_div(size, length)),
            axis_is_inner ? static_cast<int>(std::bit_floor(lanes)) : 1,
            axis_is_inner};
  }

  // Items number the spans of all rows so that neighbouring teams read neighbouring memory.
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
