// How topk writes one result, and how its gradient scatters one.
#pragma once

#include <cmath>
#include <cstdint>

#include "problems/topk.h"
#include "rules/number.h"

namespace logitkit {

// Writes element `index` of the row as the result of rank `place`.
LK_HOST_DEVICE void write_pick(const TopkProblem& problem,
                               const Offsets<TopkProblem::kOperands>& at, int64_t place,
                               int64_t index) {
  problem.indices.data[at[TopkProblem::kIndices] + place * problem.indices.stride] = index;
  if (problem.values.data == nullptr) return;
  copy_float(problem.input.data, at[TopkProblem::kInput] + index * problem.input.stride,
             problem.values.data, at[TopkProblem::kValues] + place * problem.values.stride,
             problem.input.dtype);
}

// `at` is problem.picks.offsets(pick).
LK_HOST_DEVICE void scatter_pick(const TopkBackwardProblem& problem, int64_t pick,
                                 const Offsets<TopkBackwardProblem::kOperands>& at) {
  using Problem = TopkBackwardProblem;
  const int64_t index = problem.indices[at[Problem::kIndices]];
  if (index < 0 || index >= problem.size) return problem.faults.report(pick, index);
  copy_float(problem.upstream, at[Problem::kUpstream], problem.grad.data,
             at[Problem::kGrad] + index * problem.grad.stride, problem.grad.dtype);
}

}  // namespace logitkit
