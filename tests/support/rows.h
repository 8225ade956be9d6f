// Rows of logits and their layouts, for the tests of the operators along an axis.
#pragma once

#include <cstdint>
#include <vector>

#include "support/random.h"

namespace logitkit::test {

// Numbers the elements of a row-major tensor by their row and their place along `axis`.
struct AxisRows {
  AxisRows(const Dims& shape, int axis);

  int64_t at(int64_t row, int64_t place) const {
    return (row / inner * size + place) * inner + row % inner;
  }

  template <class T>
  std::vector<T> row(const std::vector<T>& all, int64_t index) const {
    std::vector<T> own(size);
    for (int64_t place = 0; place < size; ++place) own[place] = all[at(index, place)];
    return own;
  }

  int64_t count = 1;
  int64_t size;
  int64_t inner = 1;
};

// Up to four axes, of which `axis` is now and then long.
Dims random_shape(Random& random, int& axis);

// Normal, flat, peaked, sorted, tied or widely spread, with or without -inf. No NaN and no +inf.
std::vector<double> random_logits(Random& random, int64_t count);

}  // namespace logitkit::test
