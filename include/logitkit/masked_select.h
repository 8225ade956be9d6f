// The elements that a mask selects, and the gradient.
//
// `input` has any dtype. `mask` is bool, or uint8 in which any non-zero value selects. They have
// any strides and broadcast against each other. The functions throw TypeError for a wrong dtype,
// and ValueError for a wrong shape or device, or an output that overlaps another argument.
// masked_select_size and masked_select wait for the device, so they cannot be captured in a CUDA
// graph.
#pragma once

#include <cstdint>

#include "logitkit/context.h"
#include "logitkit/export.h"
#include "logitkit/tensor.h"

namespace logitkit {

/// How many elements masked_select would write.
LOGITKIT_API int64_t masked_select_size(Context& context, const ConstView& input,
                                        const ConstView& mask);

/// Writes the selected elements, in row-major order, to the start of `out`, and returns how many
/// they are. `out` has the dtype of `input` and one axis. It may be longer than the result, and the
/// rest stays as it was; a shorter one is a ValueError whose `bound` is the length needed.
LOGITKIT_API int64_t masked_select(Context& context, const ConstView& input, const ConstView& mask,
                                   const View& out);

/// Overwrites `grad`, which has the shape of `input`, with its gradient. `upstream` has exactly one
/// element for each selected one. Dtypes and sums are as in embedding_backward.
/// On a GPU it never waits: for an `upstream` of another length, Context::check throws.
LOGITKIT_API void masked_select_backward(Context& context, const ConstView& mask,
                                         const ConstView& upstream, const View& grad);

}  // namespace logitkit
