// Cross-entropy and its gradients, with PyTorch's meaning.
//
// `input` holds logits in float32, float16, bfloat16 or float64, with shape (C), (N, C) or
// (N, C, d1, ...) and any strides. Its shape without the class axis is the shape of the positions.
// `target` holds either a class for each position, in any integer type, or probabilities, in any
// float type and the shape of `input`. `loss` has any float type, and the shape of the positions
// for Reduction::kNone, otherwise ().
//
// Every function throws IndexError for a class outside [0, C) that is not `ignore_index`, TypeError
// for a wrong dtype, and ValueError for a wrong shape, option or device, or an output that overlaps
// another argument. A NaN or +inf logit is no error: it makes that position's results NaN.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>

#include "logitkit/context.h"
#include "logitkit/export.h"
#include "logitkit/tensor.h"

namespace logitkit {

enum class Reduction : uint8_t { kNone = 0, kMean = 1, kSum = 2 };

/// A number, or a tensor that is read on its device without waiting for it.
using NumberOrView = std::variant<double, ConstView>;

/// New fields are only ever added at the end.
struct CrossEntropyOptions {
  /// A weight for each class: shape (C), any float type.
  std::optional<ConstView> weight{};
  /// The class axis; negative counts from the end. By default 1, or 0 for shape (C).
  std::optional<int> dim{};
  /// Positions with this class add nothing to the loss, its denominator or the gradient.
  int64_t ignore_index = -100;
  /// The mean divides by the counted targets' total weight, or for probabilities by the positions.
  Reduction reduction = Reduction::kMean;
  /// In [0, 1]: the share of the target that is spread evenly over all classes.
  double label_smoothing = 0.0;
  /// Above 0: multiplies the logits.
  double logit_scale = 1.0;
  /// Above 0: a finite scaled logit x becomes softcap * tanh(x / softcap).
  std::optional<double> softcap{};
  /// At least 0: adds z_loss * logsumexp^2, unweighted, at each counted position.
  double z_loss = 0.0;
  /// One number that replaces the mean's denominator, as when gradients accumulate over batches.
  std::optional<NumberOrView> normalizer{};
};

/// Writes the loss, reading the logits once.
LOGITKIT_API void cross_entropy(Context& context, const ConstView& input, const ConstView& target,
                                const View& loss, const CrossEntropyOptions& options = {});

/// Writes the loss and the gradient with respect to `input`, in one pass over memory.
/// `grad` has the shape and dtype of `input`, and may be the very same view; a call that fails then
/// leaves it unchanged. `upstream` is the gradient of the final result with respect to `loss`: one
/// number, or a float tensor that broadcasts to the shape of `loss`.
LOGITKIT_API void cross_entropy_with_grad(Context& context, const ConstView& input,
                                          const ConstView& target, const View& loss,
                                          const View& grad, const CrossEntropyOptions& options = {},
                                          const NumberOrView& upstream = 1.0);

/// Numbers that cross_entropy_forward saves for each position.
inline constexpr int64_t kCrossEntropyStats = 3;

/// cross_entropy that also saves row statistics for cross_entropy_backward. `stats` is dense, with
/// shape (kCrossEntropyStats, number of positions), float64 for float64 logits and otherwise
/// float32. Its contents are private to the release that wrote them.
LOGITKIT_API void cross_entropy_forward(Context& context, const ConstView& input,
                                        const ConstView& target, const View& loss,
                                        const View& stats, const CrossEntropyOptions& options = {});

/// The gradients to compute, each with the shape and dtype of its argument.
struct CrossEntropyGrads {
  std::optional<View> input{};   ///< May be `input` itself.
  std::optional<View> target{};  ///< Only for a target of probabilities.
};

/// The gradients of a cross_entropy_forward call with the same arguments. Without `stats` it
/// computes them again, which is as fast for rows of a few classes.
/// On a GPU it never waits: a bad class gives NaN gradients there, and Context::check throws.
LOGITKIT_API void cross_entropy_backward(Context& context, const ConstView& input,
                                         const ConstView& target,
                                         const std::optional<ConstView>& stats,
                                         const NumberOrView& upstream,
                                         const CrossEntropyGrads& grads,
                                         const CrossEntropyOptions& options = {});

/// cross_entropy with CANN Bench's prototype. `reduction` is "none", "mean" or "sum".
LOGITKIT_API void cross_entropy_loss(Context& context, const ConstView& x, const ConstView& target,
                                     const View& loss, std::string_view reduction = "mean",
                                     int64_t ignore_index = -100);

}  // namespace logitkit
