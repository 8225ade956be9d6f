// Shapes and strides, and their folded form that kernels walk.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "core/portable.h"
#include "logitkit/tensor.h"

namespace logitkit {

LK_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Returns nothing if a size is negative or the product of the non-zero sizes overflows.
std::optional<int64_t> checked_element_count(const Dims& shape);

// For a shape that has been checked.
int64_t element_count(const Dims& shape);

Dims without_axis(const Dims& dims, int axis);

bool is_contiguous(const ConstView& view);

// The strides that read `view` as if it had `shape`, or nothing if it does not broadcast to it.
std::optional<Dims> broadcast_strides(const ConstView& view, const Dims& shape);

// Where one element lies in each of N tensors.
template <int N>
struct Offsets {
  int64_t of[N];

  LK_HOST_DEVICE int64_t operator[](int operand) const { return of[operand]; }
};

// N tensors of one shape, walked together in row-major order. It has at least one axis.
template <int N>
struct Layout {
  int rank;
  int64_t count;
  int64_t shape[kMaxRank];
  int64_t strides[kMaxRank][N];

  LK_HOST_DEVICE int64_t inner_size() const { return shape[rank - 1]; }
  LK_HOST_DEVICE int64_t inner_stride(int operand) const { return strides[rank - 1][operand]; }

  LK_HOST_DEVICE Offsets<N> offsets(int64_t index) const {
    Offsets<N> offsets{};
    LK_DEVICE_NO_UNROLL
    for (int axis = rank - 1; axis >= 0; --axis) {
      const int64_t outer = axis == 0 ? 0 : index / shape[axis];
      const int64_t within = index - outer * shape[axis];
      for (int i = 0; i < N; ++i) offsets.of[i] += within * strides[axis][i];
      index = outer;
    }
    return offsets;
  }

  // Calls `visit(index, length, offsets)` for each row of for_each_rectangle's pieces.
  template <class Visitor>
  void for_each_run(int64_t begin, int64_t end, Visitor&& visit) const {
    for_each_rectangle(*this, begin, end, [&](const auto& piece) {
      for (int64_t row = 0; row < piece.rows; ++row) {
        visit(piece.index + row * piece.length, piece.length, piece.offsets(row, 0));
      }
    });
  }
};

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

// Calls `visit(rectangle)` for the pieces of [begin, end), in order. They are large even where the
// last axis is short.
template <int N, class Visitor>
void for_each_rectangle(const Layout<N>& layout, int64_t begin, int64_t end, Visitor&& visit) {
  Rectangle<N> piece{.index = begin, .rows = 1, .length = end - begin};
  const int outer = std::max(layout.rank - 2, 0);
  for (int i = 0; i < N; ++i) {
    piece.down.of[i] = layout.strides[outer][i];
    piece.along.of[i] = layout.inner_stride(i);
  }
  const int64_t width = layout.inner_size();
  while (end > piece.index) {  // nvcc takes `piece.index <` for the start of a template.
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

// Layout::offsets for one operand.
template <int N>
LK_HOST_DEVICE int64_t offset_of(const Layout<N>& layout, int operand, int64_t index) {
  int64_t offset = 0;
  LK_DEVICE_NO_UNROLL
  for (int axis = layout.rank - 1; axis > 0; --axis) {
    const int64_t outer = index / layout.shape[axis];
    offset += (index - outer * layout.shape[axis]) * layout.strides[axis][operand];
    index = outer;
  }
  return offset + index * layout.strides[0][operand];
}

// The same walk through only some of the tensors.
template <int kCount, int N>
Layout<kCount> only_operands(const Layout<N>& all, const std::array<int, kCount>& operands) {
  Layout<kCount> layout{.rank = all.rank, .count = all.count};
  for (int axis = 0; axis < all.rank; ++axis) {
    layout.shape[axis] = all.shape[axis];
    for (int i = 0; i < kCount; ++i) layout.strides[axis][i] = all.strides[axis][operands[i]];
  }
  return layout;
}

// Gives `operand` the strides of a dense array, which has element i at offset i.
template <int N>
void make_dense(Layout<N>& layout, int operand) {
  int64_t stride = 1;
  for (int axis = layout.rank - 1; axis >= 0; stride *= layout.shape[axis--]) {
    layout.strides[axis][operand] = stride;
  }
}

// Drops axes of size 1, and merges neighbouring axes that are contiguous with each other in every
// tensor. Empty strides stand for a tensor that is absent.
template <int N>
Layout<N> fold_layout(const Dims& shape, const std::array<Dims, N>& strides) {
  Layout<N> layout{};
  layout.count = element_count(shape);
  for (int axis = 0; axis < shape.size() && layout.count > 0; ++axis) {
    if (shape[axis] == 1) continue;
    const auto stride = [&](int i) { return strides[i].empty() ? 0 : strides[i][axis]; };
    bool joins = layout.rank > 0;
    for (int i = 0; i < N && joins; ++i) joins = layout.inner_stride(i) == stride(i) * shape[axis];
    if (!joins) layout.shape[layout.rank++] = 1;
    layout.shape[layout.rank - 1] *= shape[axis];
    for (int i = 0; i < N; ++i) layout.strides[layout.rank - 1][i] = stride(i);
  }
  if (layout.rank == 0) layout.shape[layout.rank++] = layout.count;
  return layout;
}

}  // namespace logitkit
