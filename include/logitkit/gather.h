// Single elements along one axis, by id, and the gradient.
//
// Both functions take any strides. `dim` may count from the end; ids may not. `index` has any
// integer type and the rank of `input`, and is no larger than it on the other axes. They throw
// IndexError for the first id, in row-major order, outside the axis, TypeError for a wrong dtype,
// and ValueError for a wrong shape, dim or device, or an output that overlaps another argument.
#pragma once

#include "logitkit/context.h"
#include "logitkit/export.h"
#include "logitkit/tensor.h"

namespace logitkit {

/// For dim 1, out[i, j, k] = input[i, index[i, j, k], k]. `input` has any dtype. `out` has that
/// dtype and the shape of `index`.
LOGITKIT_API void gather(Context& context, const ConstView& input, int dim, const ConstView& index,
                         const View& out);

/// Overwrites `grad`, which has the shape of `input`, with its gradient. `upstream` is the gradient
/// of `out`. Dtypes, sums and waiting are as in embedding_backward.
LOGITKIT_API void gather_backward(Context& context, int dim, const ConstView& index,
                                  const ConstView& upstream, const View& grad);

}  // namespace logitkit
