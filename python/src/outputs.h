// New NumPy arrays and torch tensors for the results of an operator.
#pragma once

#include "logitkit/tensor.h"
#include "module.h"

namespace logitkit::python {

// Allocates an array of the same library as `like`, with the dtype, shape, strides and device of
// `view`, and sets `view.data`. If `has_its_dtype`, the dtype object is taken from `like`, since
// kFloat8 stands for several. A large gradient may reuse the memory of an earlier one.
nb::object new_array(View& view, nb::handle like, bool has_its_dtype, bool is_gradient);

}  // namespace logitkit::python
