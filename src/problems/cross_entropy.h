// Cross-entropy: the loss, its gradients, or both. A position is one row of logits.
#pragma once

#include <cstdint>

#include "logitkit/cross_entropy.h"
#include "problems/operands.h"

namespace logitkit {

// Where this rank's logits lie in a vocabulary that is sharded among ranks. Targets and class
// weights still refer to the whole vocabulary.
struct VocabularySlice {
  int64_t start;
  int64_t vocab_size;
};

// A slice has this many statistics for each position: the four fields of RowStats as the scan left
// them, then the target's logit if the slice holds it, and otherwise 0.
inline constexpr int64_t kSliceStats = 5;

struct CrossEntropyProblem {
  enum Operand { kLogits, kTarget, kLoss, kUpstream, kGrad, kTargetGrad, kOperands };

  Layout<kOperands> positions;
  int64_t num_classes;
  // Whether classes lie closer together in memory than positions do.
  bool classes_are_inner;

  AxisTensor<const void> logits;
  AxisTensor<const void> target;  // Class ids, or probabilities (a soft target).
  AxisTensor<const void> weight;
  AxisTensor<void> loss;
  AxisTensor<void> grad;
  AxisTensor<void> target_grad;
  // Statistics that forward saves for backward, with shape (3, positions) and the logits' Real
  // type: max, sum_exp_others and mass. Either may be null. A slice has kSliceStats of them, and
  // either writes its own and nothing else, or reads those that were merged over all ranks.
  Memory<void> stats_out;
  Memory<const void> stats_in;
  NumberSource upstream;
  NumberSource normalizer;
  bool has_normalizer;

  Reduction reduction;
  double smoothing;
  double logit_scale;
  double softcap;  // 0 for none.
  double z_loss;
  IdRange ids;
  FaultSink faults;
  VocabularySlice slice;    // All 0 if the logits hold every class.
  bool negated;             // The result is minus the loss. Never set with smoothing or z_loss.
  bool logits_are_scratch;  // An in-place gradient may overwrite them even if an id is bad.

  LK_HOST_DEVICE bool is_slice() const { return slice.vocab_size > 0; }
  LK_HOST_DEVICE int64_t vocab_size() const { return is_slice() ? slice.vocab_size : num_classes; }
  LK_HOST_DEVICE bool holds_class(int64_t c) const { return c >= 0 && c < num_classes; }
  LK_HOST_DEVICE bool is_soft() const { return is_float(target.dtype); }
  // Whether the target puts probability on more than one class.
  LK_HOST_DEVICE bool has_spread() const { return is_soft() || smoothing > 0; }
  LK_HOST_DEVICE bool wants_grads() const {
    return grad.data != nullptr || target_grad.data != nullptr;
  }
  LK_HOST_DEVICE bool in_place() const { return grad.data != nullptr && grad.data == logits.data; }
  // Whether a bad id must stop an in-place gradient, so that the error leaves the input unchanged.
  LK_HOST_DEVICE bool guards_logits() const { return in_place() && !logits_are_scratch; }
  LK_HOST_DEVICE bool reduces_loss() const {
    return loss.data != nullptr && reduction != Reduction::kNone;
  }

  // Whether a pass over the targets must come before the logits: to know the mean's denominator
  // before the first gradient, or to find a bad id before the first logit is overwritten.
  LK_HOST_DEVICE bool needs_tally() const {
    const bool counts = reduction == Reduction::kMean && !has_normalizer;
    return !is_soft() && wants_grads() && (counts || guards_logits());
  }
};

}  // namespace logitkit
