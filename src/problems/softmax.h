// softmax, log_softmax, logsumexp and their gradients.
#pragma once

#include <cstdint>

#include "problems/operands.h"

namespace logitkit {

// What each element becomes. p is the row's softmax, and g is the upstream gradient.
enum class SoftmaxKind : uint8_t {
  kSoftmax,             // p
  kLogSoftmax,          // x - logsumexp(x)
  kSoftmaxBackward,     // p * (g - dot), where dot = sum(p * g)
  kLogSoftmaxBackward,  // g - p * dot, where dot = sum(g)
  kLogSumExpBackward,   // p * dot, where dot is the row's one g
  // These two write one result for each row, and no elements.
  kLogSumExp,
  kNormalizers,  // Two adjacent doubles: max, and log(sum(exp(x - max))).
};

struct SoftmaxProblem {
  enum Operand { kInput, kUpstream, kOut, kOperands };

  SoftmaxKind kind;
  int64_t size;
  bool axis_is_inner;
  AxisTensor<const void> input;
  AxisTensor<const void> upstream;
  AxisTensor<void> out;
  Layout<kOperands> rows;

  LK_HOST_DEVICE bool writes_elements() const { return kind < SoftmaxKind::kLogSumExp; }

  // Whether there is a g for each element, so that the scan must also sum `dot`.
  LK_HOST_DEVICE bool sums_upstream() const {
    return kind == SoftmaxKind::kSoftmaxBackward || kind == SoftmaxKind::kLogSoftmaxBackward;
  }
};

}  // namespace logitkit
