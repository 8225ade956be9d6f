// Whole slices along one axis, by id, and the gradient.
//
// Both functions take any strides. `dim` may count from the end; ids may not. `index` has shape (N)
// or (), and any integer type but uint8, which could be meant as a mask. They throw IndexError for
// the first id outside the axis, TypeError for a wrong dtype, and ValueError for a wrong shape, dim
// or device, or an output that overlaps another argument.
#pragma once

#include "logitkit/context.h"
#include "logitkit/export.h"
#include "logitkit/tensor.h"

namespace logitkit {

/// out[..., i, ...] = input[..., index[i], ...]. `input` has any dtype. `out` has that dtype, and
/// the shape of `input` with N in place of axis `dim`.
LOGITKIT_API void index_select(Context& context, const ConstView& input, int dim,
                               const ConstView& index, const View& out);

/// Overwrites `grad`, which has the shape of `input`, with its gradient. `upstream` is the gradient
/// of `out`. Dtypes, sums and waiting are as in embedding_backward.
LOGITKIT_API void index_select_backward(Context& context, int dim, const ConstView& index,
                                        const ConstView& upstream, const View& grad);

}  // namespace logitkit
