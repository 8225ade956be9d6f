// What argmax, argmin and count_nan find in a part of a row, and how two parts merge.
#pragma once

#include <cmath>
#include <cstdint>

#include "problems/argmax.h"
#include "rules/order.h"

namespace logitkit {

// The partial result for a single element. For kCountNaN its `index` holds the count of NaNs.
template <class Real>
LK_HOST_DEVICE Ranked found_at(Search search, Real value, int64_t index) {
  if (search == Search::kCountNaN) return {0, value != value ? 1 : 0};
  return {order_key(search == Search::kLargest ? value : -value), index};
}

LK_HOST_DEVICE Ranked merge_found(Search search, const Ranked& a, const Ranked& b) {
  return search == Search::kCountNaN ? Ranked{0, a.index + b.index} : first_of(a, b);
}

LK_HOST_DEVICE void write_found(const ArgmaxProblem& problem,
                                const Offsets<ArgmaxProblem::kOperands>& at, int64_t index) {
  problem.indices[at[ArgmaxProblem::kIndices]] = index;
  if (problem.values == nullptr) return;
  copy_float(problem.input, at[ArgmaxProblem::kInput] + index * problem.along.inner_stride(0),
             problem.values, at[ArgmaxProblem::kValues], problem.dtype);
}

}  // namespace logitkit
