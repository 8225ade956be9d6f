// What the fused head's steps do for one token.
#pragma once

#include <cmath>
#include <cstdint>

#include "problems/linear_cross_entropy.h"
#include "rules/cross_entropy.h"

namespace logitkit {

LK_HOST_DEVICE TokenTotals operator+(const TokenTotals& a, const TokenTotals& b) {
  return {a.chosen + b.chosen, a.counted + b.counted, a.correct + b.correct,
          a.weight + b.weight, a.loss + b.loss,       a.entropy + b.entropy};
}

struct ChosenToken {
  int64_t id;
  TokenTotals totals;
};

// Reads a position's target, and reports it if it is bad.
LK_HOST_DEVICE ChosenToken read_token(const TokenChoice& choice, int64_t position) {
  const CrossEntropyProblem& problem = choice.problem;
  const int64_t id =
      load_integer(problem.target.data, problem.target.dtype,
                   offset_of(problem.positions, CrossEntropyProblem::kTarget, position));
  if (is_ignored(problem.ids, id)) return {kIgnoredToken, {.chosen = choice.drops_ignored ? 0 : 1}};
  if (is_bad(problem.ids, id)) {
    problem.faults.report(position, id);
    return {kBadToken, {.chosen = 1}};
  }
  const AxisTensor<const void>& weights = problem.weight;
  const double weight = weights.data != nullptr
                            ? load_float<double>(weights.data, weights.dtype, id * weights.stride)
                            : 1;
  return {id, {.chosen = 1, .counted = 1, .weight = weight}};
}

template <class Void>
LK_HOST_DEVICE int64_t row_offset(const TokenRows<Void>& rows, int64_t row) {
  return rows.layout.offsets(rows.positions != nullptr ? rows.positions[row] : row)[0];
}

// If not, the row is all `filler`.
LK_HOST_DEVICE bool reads_row(const RowCopy& copy, int64_t row) {
  return copy.from.data != nullptr && (copy.ids == nullptr || copy.ids[row] != kIgnoredToken);
}

LK_HOST_DEVICE TokenTotals read_results(const TokenSum& sum, int64_t token) {
  TokenTotals own{};
  own.loss = load_float<double>(sum.losses, sum.dtype, token);
  if (sum.entropies != nullptr) {
    own.entropy = load_float<double>(sum.entropies, sum.dtype, token);
    own.correct = sum.correct[token] ? 1 : 0;
  }
  return own;
}

LK_HOST_DEVICE void write_totals(const TokenSum& sum, const TokenTotals& totals) {
  const CrossEntropyProblem& problem = sum.problem;
  const TokenTotals* chosen = sum.chosen;
  if (problem.reduces_loss()) {
    store_float(problem.loss.data, problem.loss.dtype, 0,
                reduced_loss(problem, totals.loss, chosen->weight));
  }
  if (sum.entropies == nullptr) return;
  *sum.counted_out = chosen->counted;
  *sum.correct_out = totals.correct;
  store_float(sum.entropy_out.data, sum.entropy_out.dtype, 0, totals.entropy);
}

}  // namespace logitkit
