// The log-probabilities of chosen tokens in each row of logits, and statistics of the row.
//
// `logits` has shape (..., V), any float type and any strides. `ids` has any integer type, and
// shape
// (...) for one id a row or (..., K) for K of them, which may repeat. Results are computed in at
// least float32, and have any float type.
//
// Both functions throw IndexError for an id outside [0, V) that is not `ignore_index`, TypeError
// for a wrong dtype, and ValueError for a wrong shape, option or device, or an output that overlaps
// another argument. A NaN or +inf logit is no error: it makes that position's results NaN.
#pragma once

#include <cstdint>
#include <optional>

#include "logitkit/context.h"
#include "logitkit/cross_entropy.h"
#include "logitkit/export.h"
#include "logitkit/tensor.h"

namespace logitkit {

/// A logit is scaled, then capped, then divided by the temperature. New fields are only ever added
/// at the end.
struct TokenLogprobsOptions {
  double temperature = 1.0;  ///< Above 0.
  double logit_scale = 1.0;  ///< Above 0.
  /// Above 0: a finite scaled logit x becomes softcap * tanh(x / softcap).
  std::optional<double> softcap{};
  /// This id is padding, whose log-probability is 0. A row whose ids are all padding is not read,
  /// and its statistics and its gradient are 0.
  int64_t ignore_index = -100;
  /// Shape (..., S), in any integer type: the set of tokens that each row's softmax is taken over,
  /// padded with `ignore_index`. An id outside it has the log-probability -inf. The other results
  /// still describe the whole row.
  std::optional<ConstView> support{};
};

/// `logprobs` and `is_top1` have the shape of `ids`, and the others have shape (...). New fields
/// are only ever added at the end.
struct TokenLogprobs {
  View logprobs;
  std::optional<View> entropy{};  ///< In nats.
  /// bool or uint8: whether the id is its row's argmax, the lowest index among ties.
  std::optional<View> is_top1{};
  /// The mean of the row's logits, after the scale, the cap and the temperature.
  std::optional<View> mean_logit{};
  std::optional<View> log_sum_sq_probs{};  ///< log(sum(p^2)) over the row's probabilities p.
};

/// The gradients of the final result with respect to TokenLogprobs: each one number, or a float
/// tensor that broadcasts to the shape of that field.
struct TokenLogprobsUpstream {
  NumberOrView logprobs = 1.0;
  std::optional<NumberOrView> entropy{};
  std::optional<NumberOrView> mean_logit{};
  std::optional<NumberOrView> log_sum_sq_probs{};
};

/// Writes the results, reading the logits once.
LOGITKIT_API void token_logprobs(Context& context, const ConstView& logits, const ConstView& ids,
                                 const TokenLogprobs& results,
                                 const TokenLogprobsOptions& options = {});

/// Writes the gradient with respect to `logits` to `grad`, which has their shape and dtype and
/// memory of its own. On a GPU it never waits: a bad id gives NaN there, and Context::check throws.
LOGITKIT_API void token_logprobs_backward(Context& context, const ConstView& logits,
                                          const ConstView& ids,
                                          const TokenLogprobsUpstream& upstream, const View& grad,
                                          const TokenLogprobsOptions& options = {});

}  // namespace logitkit
