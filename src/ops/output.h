// Outputs that are allocated during the call. An operator states each output's dtype and shape
// once, in Call::output. That checks a caller's view, or allocates if the view is a placeholder, so
// the bindings call the public functions and compute no shapes themselves.
#pragma once

#include <optional>

#include "logitkit/tensor.h"

namespace logitkit {

class PendingOutput {
 public:
  PendingOutput() = default;
  PendingOutput(const PendingOutput&) = delete;
  PendingOutput& operator=(const PendingOutput&) = delete;

  // The view to pass to the operator. `shape` holds the sizes that the caller chooses, if any.
  View placeholder(const Dims& shape = {});

  // Null if `view` is no placeholder.
  static PendingOutput* behind(const ConstView& view);

  // Returns new memory on the call's device. `strides` are dense, and only a preference.
  virtual View allocate(DType dtype, const Dims& shape, const Dims& strides) = 0;

  // For an output that may have several dtypes. Without it the operator picks the usual one.
  std::optional<DType> chosen_dtype;
  // Whether a reduced axis stays at size 1, as with PyTorch's keepdim.
  bool keeps_axes = false;

 protected:
  ~PendingOutput() = default;
};

// Dense strides that put the axes in the same order in memory as `strides` do. They are row-major
// for an expanded tensor, which has no such order.
Dims dense_strides_like(const Dims& shape, const Dims& strides);

}  // namespace logitkit
