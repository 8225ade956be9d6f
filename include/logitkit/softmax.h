// softmax, log_softmax and logsumexp along an axis, and their gradients, with PyTorch's meaning.
//
// `input` is float32, float16, bfloat16 or float64, with any strides. Every other tensor has its
// dtype. A negative `dim` counts from the end.
//
// -inf has probability 0. A row that holds NaN or +inf, or nothing but -inf, has no probabilities:
// its softmax and log_softmax are NaN, and its logsumexp is NaN, +inf or -inf respectively.
//
// Every function throws TypeError for a wrong dtype, and ValueError for a wrong shape, axis or
// device, or an output that overlaps another argument.
#pragma once

#include "logitkit/context.h"
#include "logitkit/export.h"
#include "logitkit/tensor.h"

namespace logitkit {

/// `out` has the shape of `input`.
LOGITKIT_API void softmax(Context& context, const ConstView& input, const View& out, int dim = -1);
LOGITKIT_API void log_softmax(Context& context, const ConstView& input, const View& out,
                              int dim = -1);

/// `out` has the shape of `input` without axis `dim`, or with it at size 1. An empty axis gives
/// -inf.
LOGITKIT_API void logsumexp(Context& context, const ConstView& input, const View& out,
                            int dim = -1);

/// These take the forward call's input, not its result, which the caller may have changed.
/// `upstream` is the gradient with respect to that result, in its shape. `grad` has the shape of
/// `input`.
LOGITKIT_API void softmax_backward(Context& context, const ConstView& input,
                                   const ConstView& upstream, const View& grad, int dim = -1);
LOGITKIT_API void log_softmax_backward(Context& context, const ConstView& input,
                                       const ConstView& upstream, const View& grad, int dim = -1);
LOGITKIT_API void logsumexp_backward(Context& context, const ConstView& input,
                                     const ConstView& upstream, const View& grad, int dim = -1);

}  // namespace logitkit
