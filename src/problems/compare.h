// compare: summarises the differences between two tensors of one shape.
#pragma once

#include <cstdint>

#include "problems/operands.h"

namespace logitkit {

// An element matches if |actual - golden| <= atol + rtol * |golden|.
struct Tolerance {
  double atol;
  double rtol;
  bool equal_nan;
};

struct CompareProblem {
  static constexpr int kActual = 0;
  static constexpr int kGolden = 1;

  Memory<const void> data[2];
  DType dtype[2];  // A float or an integer type.
  Layout<2> layout;
  Tolerance tolerance;

  LK_HOST_DEVICE bool both_integers() const {
    return is_integer(dtype[kActual]) && is_integer(dtype[kGolden]);
  }
};

// The kernel's result, for the tensors or a part of them. A part without elements is all zero.
struct Differences {
  double relative_sum;
  double max_relative;
  double max_absolute;
  int64_t worst;  // The lowest row-major index at which the difference is `max_absolute`.
  int64_t mismatches;
  int64_t actual_nans;
  int64_t actual_infinities;
  int64_t golden_nans;
  int64_t golden_infinities;
};

}  // namespace logitkit
