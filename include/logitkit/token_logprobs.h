// The log-probability of one token in each row of logits, and the row's entropy.
//
// `logits` has shape (..., V), any float type and any strides. `ids` has shape (...) and any
// integer type. Results have shape (...) and any float type, and are computed in at least float32.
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
  /// At this id the row is not read, and the log-probability, the entropy and the gradient are 0.
  int64_t ignore_index = -100;
};

struct TokenLogprobs {
  View logprobs;
  std::optional<View> entropy{};  ///< In nats.
};

/// The gradients of the final result with respect to TokenLogprobs: each one number, or a float
/// tensor that broadcasts to the shape of `ids`.
struct TokenLogprobsUpstream {
  NumberOrView logprobs = 1.0;
  std::optional<NumberOrView> entropy{};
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
