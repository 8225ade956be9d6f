// Log-probabilities together with entropy. Without entropy they run as a negated cross-entropy.
#pragma once

#include <cstdint>

#include "problems/cross_entropy.h"

namespace logitkit {

struct TokenLogprobsProblem {
  enum Operand { kEntropy, kEntropyUpstream, kOperands };

  // It has class targets, and no weights, smoothing, z-loss or reduction. Its `loss` receives the
  // log-probability.
  CrossEntropyProblem tokens;
  // Walks the same positions as `tokens.positions`.
  Layout<kOperands> positions;
  AxisTensor<void> entropy;
  NumberSource entropy_upstream;
  bool has_entropy_upstream;
  // If not null, a dense array that receives whether each id is its row's argmax.
  Memory<bool> correct;
  // If not null, dense arrays of shape (2, positions) in the logits' Real type: the mean logit and
  // log(sum(p^2)), and their upstream gradients. The gradient at the id then lacks these two terms.
  Memory<void> moments;
  Memory<const void> moments_upstream;
};

}  // namespace logitkit
