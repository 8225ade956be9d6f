// Rows of a table, by id, and the table's gradient.
//
// Both functions take any strides, and ids of any shape and integer type. They throw IndexError for
// the first id, in row-major order, outside [0, V), TypeError for a wrong dtype, and ValueError for
// a wrong shape, option or device, or an output that overlaps another argument.
#pragma once

#include <cstdint>
#include <optional>

#include "logitkit/context.h"
#include "logitkit/export.h"
#include "logitkit/tensor.h"

namespace logitkit {

/// New fields are only ever added at the end.
struct EmbeddingOptions {
  /// In [-V, V): a row whose gradient is 0. It is looked up like any other.
  std::optional<int64_t> padding_idx{};
};

/// out[..., :] = weight[input[...], :]. `weight` has shape (V, D) and any dtype. `out` has that
/// dtype, and the shape of `input` followed by D.
LOGITKIT_API void embedding(Context& context, const ConstView& input, const ConstView& weight,
                            const View& out, const EmbeddingOptions& options = {});

/// Overwrites `grad`, of shape (V, D), with the gradient of `weight`. `upstream` is the gradient of
/// `out`. The two share one float or complex dtype. Sums are kept in float32, or in float64 for
/// such elements, and have the same bits on every run and thread count.
/// On a GPU it never waits: a bad id adds nothing, and Context::check throws.
LOGITKIT_API void embedding_backward(Context& context, const ConstView& input,
                                     const ConstView& upstream, const View& grad,
                                     const EmbeddingOptions& options = {});

}  // namespace logitkit
