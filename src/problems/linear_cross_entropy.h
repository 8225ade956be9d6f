// The fused head's steps around its matmuls: choose the tokens, copy their rows, sum their results.
#pragma once

#include <cstdint>

#include "problems/cross_entropy.h"

namespace logitkit {

// These replace the class id of such a token in TokenChoice::ids.
inline constexpr int64_t kIgnoredToken = -1;
inline constexpr int64_t kBadToken = -2;

// Sums over tokens. Kernels add them in a fixed order.
struct TokenTotals {
  int64_t chosen;   // Tokens that go into the matmuls.
  int64_t counted;  // Tokens with a valid target.
  int64_t correct;  // Tokens whose target is the argmax.
  double weight;
  double loss;
  double entropy;
};

// Checks the targets, and lists in order the tokens that go into the matmuls.
struct TokenChoice {
  CrossEntropyProblem problem;  // The whole call's, not a chunk's.
  bool drops_ignored;
  Memory<int64_t> positions;
  Memory<int64_t> ids;
  Memory<TokenTotals> totals;
};

// Rows of floats. If `positions` is given, row i is the tensor's row positions[i].
template <class Void>
struct TokenRows {
  Memory<Void> data;
  DType dtype;
  Layout<1> layout;
  int64_t column_stride;
  Memory<const int64_t> positions;
};

// to = from, or to += from, converting between float types.
struct RowCopy {
  TokenRows<const void> from;  // If its data is null, every element is `filler`.
  TokenRows<void> to;
  int64_t rows;
  int64_t columns;
  bool accumulate;
  Memory<const int64_t> ids;  // If given, an ignored token's row is `filler` and is not read.
  float filler;

  LK_HOST_DEVICE bool needs_double() const {
    return from.dtype == DType::kFloat64 || to.dtype == DType::kFloat64;
  }
};

// Sums the chosen tokens' results into the reduced loss and the call's TokenStats.
struct TokenSum {
  CrossEntropyProblem problem;  // The whole call's, not a chunk's.
  int64_t count;
  Memory<const TokenTotals> chosen;  // TokenChoice::totals.
  DType dtype;                       // The dtype of `losses` and `entropies`.
  Memory<const void> losses;
  // This and the fields below are null unless the caller wants TokenStats.
  Memory<const void> entropies;
  Memory<const bool> correct;
  Memory<int64_t> counted_out;
  Memory<int64_t> correct_out;
  AxisTensor<void> entropy_out;
};

}  // namespace logitkit
