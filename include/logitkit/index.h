// Python's input[key] for one key, and the gradient.
//
// `input` has any dtype and strides. `key` is one of:
// - Ids along the first axis, of any shape and any integer type but uint8, which could be meant as
//   a mask. Negative ids count from the end. The result has the shape of `key`, then the other
//   axes.
// - A bool mask with the shape of the leading axes. The result has one axis for the true elements,
//   in row-major order, then the other axes. index_shape and index then wait for the device, so
//   they cannot be captured in a CUDA graph.
//
// The functions throw IndexError for the first id, in row-major order, outside [-size, size),
// TypeError for a wrong dtype, and ValueError for a wrong shape or device, or an output that
// overlaps another argument.
#pragma once

#include "logitkit/context.h"
#include "logitkit/export.h"
#include "logitkit/tensor.h"

namespace logitkit {

/// The shape of input[key]. It reads a mask, but no ids.
LOGITKIT_API Dims index_shape(Context& context, const ConstView& input, const ConstView& key);

/// Writes input[key]. `out` has the dtype of `input` and the shape that index_shape returns.
LOGITKIT_API void index(Context& context, const ConstView& input, const ConstView& key,
                        const View& out);

/// Overwrites `grad`, which has the shape of `input`, with its gradient. `upstream` is the gradient
/// of `out`. Dtypes, sums and waiting are as in embedding_backward, with a mask too.
LOGITKIT_API void index_backward(Context& context, const ConstView& key, const ConstView& upstream,
                                 const View& grad);

}  // namespace logitkit
