// The k largest values along an axis, and their gradient.
//
// Both functions throw TypeError for a wrong dtype, and ValueError for a wrong shape, axis or
// device, or an output that overlaps another argument. A negative `dim` counts from the end.
#pragma once

#include <cstdint>

#include "logitkit/context.h"
#include "logitkit/export.h"
#include "logitkit/tensor.h"

namespace logitkit {

/// `input` is float32, float16, bfloat16 or float64, with any strides. `values` (the same dtype)
/// and `indices` (int64) have its shape, with `k` on axis `dim`. They are sorted from the largest
/// down, with NaN above +inf and equal values by lowest index. A `k` below 0 or above the axis's
/// size is a ValueError.
LOGITKIT_API void topk(Context& context, const ConstView& input, int64_t k, const View& values,
                       const View& indices, int dim = -1);

/// The gradient of topk, max or min: `grad`, in the shape of their input, becomes `upstream` at
/// `indices` and 0 elsewhere. `indices` is as they wrote it, and `upstream` has its shape and the
/// dtype of `grad`. An index outside the axis is an IndexError. On a GPU the call never waits: it
/// skips that index, and Context::check throws.
LOGITKIT_API void topk_backward(Context& context, const ConstView& indices,
                                const ConstView& upstream, const View& grad, int dim = -1);

}  // namespace logitkit
