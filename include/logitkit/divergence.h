// The divergence between a student's and a teacher's distribution over tokens, for distillation.
//
// Let q be the softmax of the student's logits and p that of the teacher's, both at the
// temperature. The divergence of one position is
//
//   beta = 0    KL(p || q), the forward KL
//   beta = 1    KL(q || p), the reverse KL
//   otherwise   beta KL(p || m) + (1 - beta) KL(q || m), with m = beta p + (1 - beta) q
//
// in nats, with no factor of the squared temperature. Only the student gets a gradient. `loss` has
// any float type, and the shape of the positions for Reduction::kNone, otherwise ().
//
// A token at -inf in both adds nothing. One at -inf in the student alone makes the forward KL +inf,
// with a finite gradient. One at -inf in the teacher alone makes the reverse KL +inf, and that
// position's gradient NaN. A NaN or +inf logit makes that position's results NaN.
//
// Every function throws TypeError for a wrong dtype, and ValueError for a wrong shape, option or
// device, or an output that overlaps another argument.
#pragma once

#include <cstdint>
#include <optional>

#include "logitkit/context.h"
#include "logitkit/cross_entropy.h"
#include "logitkit/export.h"
#include "logitkit/linear_cross_entropy.h"
#include "logitkit/tensor.h"

namespace logitkit {

/// New fields are only ever added at the end.
struct DivergenceOptions {
  double beta = 0.0;         ///< In [0, 1].
  double temperature = 1.0;  ///< Above 0.
  /// bool or uint8, in the shape of the positions. A position where it is 0 is neither read nor
  /// counted, and its loss and gradient are 0.
  std::optional<ConstView> mask{};
  /// The mean divides by the number of counted positions.
  Reduction reduction = Reduction::kMean;
  /// One number that replaces the mean's denominator.
  std::optional<NumberOrView> normalizer{};
  /// The number of real tokens, for two models whose vocabularies are padded to different sizes.
  /// The classes from there on are not read, and their gradient is 0.
  std::optional<int64_t> vocab_size{};
};

/// `student` and `teacher` hold logits of shape (..., V), each in any float type and with any
/// strides. A KL reads them once, and any other beta twice.
LOGITKIT_API void divergence(Context& context, const ConstView& student, const ConstView& teacher,
                             const View& loss, const DivergenceOptions& options = {});

/// Also writes the gradient with respect to `student` to `grad`, which has its shape and dtype.
/// `upstream` is as in cross_entropy_with_grad.
LOGITKIT_API void divergence_with_grad(Context& context, const ConstView& student,
                                       const ConstView& teacher, const View& loss, const View& grad,
                                       const DivergenceOptions& options = {},
                                       const NumberOrView& upstream = 1.0);

/// A model's hidden states and its last layer, all in one float type. Its logits are
/// hidden weight^T + bias, scaled and then capped. New fields are only ever added at the end.
struct ModelHead {
  ConstView hidden;                 ///< Shape (..., H).
  ConstView weight;                 ///< Shape (V, H).
  std::optional<ConstView> bias{};  ///< Shape (V).
  double logit_scale = 1.0;         ///< Above 0.
  /// Above 0: a finite scaled logit x becomes softcap * tanh(x / softcap).
  std::optional<double> softcap{};
};

/// The divergence of two heads' logits, which are computed a chunk of tokens at a time as in
/// linear_cross_entropy.h. The heads may differ in H and in dtype. Masked tokens cost no matmuls.
///
/// `linear` applies to both heads, so its `linear_bias` must not be set. `entropy` receives that of
/// q at each position, in any float type.
LOGITKIT_API void linear_divergence(Context& context, const ModelHead& student,
                                    const ModelHead& teacher, const View& loss,
                                    const DivergenceOptions& options = {},
                                    const LinearOptions& linear = {},
                                    const std::optional<View>& entropy = {});

/// Also writes the gradients of the loss with respect to the student's tensors.
LOGITKIT_API void linear_divergence_with_grad(Context& context, const ModelHead& student,
                                              const ModelHead& teacher, const View& loss,
                                              const LinearGrads& grads,
                                              const DivergenceOptions& options = {},
                                              const LinearOptions& linear = {},
                                              const NumberOrView& upstream = 1.0,
                                              const std::optional<View>& entropy = {});

}  // namespace logitkit
