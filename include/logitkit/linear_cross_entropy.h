// The fused head: cross_entropy and token_logprobs of `input` times the transpose of
// `linear_weight`, a chunk of tokens at a time, so that the logits never exist in full.
//
// `input` holds hidden states of shape (..., H) and `linear_weight` has shape (V, H), both in one
// float type and with any strides. `target` has shape (...), and `ids` is as in token_logprobs.
// Errors are those of cross_entropy and token_logprobs. A call throws DeviceError if there is no
// matmul, and TypeError if the matmul lacks the dtype.
//
// Ignored tokens are dropped before the matmuls, and their hidden states are never read. On a GPU
// every function here waits once, at its start, to learn how many are left. With deferred checks or
// in a graph it does not wait, and multiplies zeros in their place.
#pragma once

#include <cstdint>
#include <optional>

#include "logitkit/context.h"
#include "logitkit/cross_entropy.h"
#include "logitkit/export.h"
#include "logitkit/matmul.h"
#include "logitkit/tensor.h"
#include "logitkit/token_logprobs.h"

namespace logitkit {

/// New fields are only ever added at the end.
struct LinearOptions {
  /// Shape (V), in the dtype of `input`. It is added before the logits are scaled.
  std::optional<ConstView> linear_bias{};
  /// What the matmul's result is rounded to: the dtype of `input` (the default), or float32 for a
  /// half-precision input.
  std::optional<DType> logits_dtype{};
  /// Above 0: the workspace to stay within, apart from the float32 sums of half-precision
  /// gradients and about a row of logits for each thread. By default 128 MiB on the CPU, 256 MiB
  /// on Metal and 1 GiB on CUDA. A chunk has at least one token.
  std::optional<int64_t> workspace_bytes{};
  /// Null for the built-in one: see has_builtin_matmul.
  Matmul* matmul = nullptr;
};

/// The gradients to compute; the others cost nothing. Each has its argument's shape and dtype. That
/// of a half-precision argument may be float32 instead. They are overwritten, not added to.
struct LinearGrads {
  std::optional<View> input{};
  std::optional<View> linear_weight{};
  std::optional<View> linear_bias{};
};

/// Sums over the counted tokens, each of shape (). Class weights do not enter them.
struct TokenStats {
  View counted;  ///< int64.
  View correct;  ///< int64: tokens whose target is the argmax, the lowest index among ties.
  View entropy;  ///< Any float type: of the scaled and capped logits, in nats.
};

/// Writes the loss, with one matmul. `options.dim` must not be set.
LOGITKIT_API void linear_cross_entropy(Context& context, const ConstView& input,
                                       const ConstView& linear_weight, const ConstView& target,
                                       const View& loss, const CrossEntropyOptions& options = {},
                                       const LinearOptions& linear = {},
                                       const std::optional<TokenStats>& stats = {});

/// Writes the loss and its gradients, with one more matmul for each. `upstream` is the gradient of
/// the final result with respect to `loss`: one number, or a float tensor that broadcasts to the
/// shape of `loss`. With float16, put the loss scale in it.
LOGITKIT_API void linear_cross_entropy_with_grad(
    Context& context, const ConstView& input, const ConstView& linear_weight,
    const ConstView& target, const View& loss, const LinearGrads& grads,
    const CrossEntropyOptions& options = {}, const LinearOptions& linear = {},
    const NumberOrView& upstream = 1.0, const std::optional<TokenStats>& stats = {});

LOGITKIT_API void linear_token_logprobs(Context& context, const ConstView& input,
                                        const ConstView& linear_weight, const ConstView& ids,
                                        const TokenLogprobs& results,
                                        const TokenLogprobsOptions& options = {},
                                        const LinearOptions& linear = {});

/// The gradients of a linear_token_logprobs call with the same arguments. It computes the logits
/// again.
LOGITKIT_API void linear_token_logprobs_backward(
    Context& context, const ConstView& input, const ConstView& linear_weight, const ConstView& ids,
    const TokenLogprobsUpstream& upstream, const LinearGrads& grads,
    const TokenLogprobsOptions& options = {}, const LinearOptions& linear = {});

}  // namespace logitkit
