// The fused head's steps around its products, as the back ends receive them: choosing the tokens,
// moving their rows, and adding up their results.
#pragma once

#include <cstdint>

#include "math/cross_entropy.h"

namespace logitkit {

// In place of a class among the chosen tokens' ids.
inline constexpr int64_t kIgnoredToken = -1;
inline constexpr int64_t kBadToken = -2;

// Sums over tokens, in a fixed order.
struct TokenTotals {
  int64_t chosen;
  int64_t counted;
  int64_t correct;
  double weight;
  double loss;
  double entropy;

  LK_HOST_DEVICE TokenTotals operator+(const TokenTotals& other) const {
    return {chosen + other.chosen, counted + other.counted, correct + other.correct,
            weight + other.weight, loss + other.loss,       entropy + other.entropy};
  }
};

// Checks the targets, and lists the tokens that go into the products, in order.
struct TokenChoice {
  CrossEntropyProblem problem;  // Of the whole call.
  bool drops_ignored;
  int64_t* positions;
  int64_t* ids;
  TokenTotals* totals;

  struct Token {
    int64_t id;
    TokenTotals totals;
  };

  LK_HOST_DEVICE Token read(int64_t position) const {
    const int64_t id =
        load_integer(problem.target.data, problem.target.dtype,
                     problem.positions.offsets(position)[CrossEntropyProblem::kTarget]);
    if (problem.ids.is_ignored(id)) return {kIgnoredToken, {drops_ignored ? 0 : 1, 0, 0, 0, 0, 0}};
    if (problem.ids.is_bad(id)) {
      problem.faults.report(position, id);
      return {kBadToken, {1, 0, 0, 0, 0, 0}};
    }
    const ClassTensor<const void>& of = problem.weight;
    const double weight =
        of.data != nullptr ? load_float<double>(of.data, of.dtype, id * of.class_stride) : 1;
    return {id, {1, 1, 0, weight, 0, 0}};
  }
};

// Rows of floats. With `positions`, row i is the tensor's row positions[i].
template <class Void>
struct TokenRows {
  Void* data;
  DType dtype;
  Layout<1> layout;
  int64_t column_stride;
  const int64_t* positions;

  LK_HOST_DEVICE int64_t offset(int64_t row) const {
    return layout.offsets(positions != nullptr ? positions[row] : row)[0];
  }
};

// to = from, or to += from, converting between float types.
struct RowCopy {
  TokenRows<const void> from;  // All `filler` if its data is null.
  TokenRows<void> to;
  int64_t rows;
  int64_t columns;
  bool accumulate;
  const int64_t* ids;  // If given, an ignored token's row is `filler` and is not read.
  float filler;

  LK_HOST_DEVICE bool reads(int64_t row) const {
    return from.data != nullptr && (ids == nullptr || ids[row] != kIgnoredToken);
  }
  LK_HOST_DEVICE bool needs_double() const {
    return from.dtype == DType::kFloat64 || to.dtype == DType::kFloat64;
  }
};

// Turns the chosen tokens' results into the reduced loss and the statistics.
struct TokenSum {
  CrossEntropyProblem problem;  // Of the whole call.
  int64_t count;
  const TokenTotals* chosen;
  DType dtype;  // Of the next two.
  const void* losses;
  const void* entropies;  // Null without statistics, like all that follow.
  const bool* correct;
  int64_t* counted_out;
  int64_t* correct_out;
  ClassTensor<void> entropy_out;

  LK_HOST_DEVICE TokenTotals read(int64_t token) const {
    TokenTotals own{};
    own.loss = load_float<double>(losses, dtype, token);
    if (entropies != nullptr) {
      own.entropy = load_float<double>(entropies, dtype, token);
      own.correct = correct[token] ? 1 : 0;
    }
    return own;
  }

  LK_HOST_DEVICE void write(const TokenTotals& totals) const {
    if (problem.reduces_loss()) {
      store_float(problem.loss.data, problem.loss.dtype, 0,
                  problem.reduced_loss(totals.loss, chosen->weight));
    }
    if (entropies == nullptr) return;
    *counted_out = chosen->counted;
    *correct_out = totals.correct;
    store_float(entropy_out.data, entropy_out.dtype, 0, totals.entropy);
  }
};

}  // namespace logitkit
