// Views with two axes, in the terms that a matmul library uses.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/memory.h"
#include "logitkit/tensor.h"

namespace logitkit {

template <class Void>
BasicView<Void> transposed(const BasicView<Void>& m) {
  return reshaped(m, {m.shape[1], m.shape[0]}, {m.strides[1], m.strides[0]});
}

// Up to `rows` by `columns` elements, from (row, column) on.
template <class Void>
BasicView<Void> submatrix(BasicView<Void> m, int64_t row, int64_t column, int64_t rows,
                          int64_t columns) {
  m.offset += (row * m.strides[0] + column * m.strides[1]) * dtype_size(m.dtype);
  m.shape = {std::min(rows, m.shape[0] - row), std::min(columns, m.shape[1] - column)};
  return m;
}

inline bool is_row_major(const ConstView& m) {
  return m.strides[1] == 1 && m.strides[0] >= m.shape[1];
}

// The leading dimension of a matrix that is row-major, or else column-major.
inline int64_t pitch_of(const ConstView& m) { return m.strides[is_row_major(m) ? 0 : 1]; }

}  // namespace logitkit
