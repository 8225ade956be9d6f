// The largest and smallest values along an axis, and the count of NaN.
//
// `input` is float32, float16, bfloat16 or float64, with any strides. A negative `dim` counts from
// the end. A result has the shape of `input` without the axes that were reduced, or with each of
// them at size 1. Values have the dtype of `input`; indices and counts are int64.
//
// NaN is the extreme in both directions, so the first NaN wins. Equal values, such as -0 and +0, go
// to the lowest index.
//
// Every function throws TypeError for a wrong dtype, and ValueError for a wrong shape, axis or
// device, or an output that overlaps another argument. All but count_nan refuse an empty axis.
#pragma once

#include <optional>

#include "logitkit/context.h"
#include "logitkit/export.h"
#include "logitkit/tensor.h"

namespace logitkit {

/// Without `dim`, the row-major index into the whole tensor.
LOGITKIT_API void argmax(Context& context, const ConstView& input, const View& indices,
                         std::optional<int> dim = {});
LOGITKIT_API void argmin(Context& context, const ConstView& input, const View& indices,
                         std::optional<int> dim = {});

/// topk_backward, in topk.h, gives the gradient of these two.
LOGITKIT_API void max(Context& context, const ConstView& input, const View& values,
                      const View& indices, int dim);
LOGITKIT_API void min(Context& context, const ConstView& input, const View& values,
                      const View& indices, int dim);

/// Without `dim`, the count over the whole tensor.
LOGITKIT_API void count_nan(Context& context, const ConstView& input, const View& counts,
                            std::optional<int> dim = {});

}  // namespace logitkit
