// Checks ids before something else uses them.
#pragma once

#include <cstdint>
#include <optional>

#include "logitkit/context.h"
#include "logitkit/export.h"
#include "logitkit/tensor.h"

namespace logitkit {

/// New fields are only ever added at the end.
struct CheckIndicesOptions {
  /// An id that passes although it is out of range.
  std::optional<int64_t> ignore_index{};
};

/// Throws IndexError for the first id, in row-major order, outside [0, size). `ids` has any shape
/// and integer type; another dtype is a TypeError, and a negative size a ValueError.
LOGITKIT_API void check_indices(Context& context, const ConstView& ids, int64_t size,
                                const CheckIndicesOptions& options = {});

}  // namespace logitkit
