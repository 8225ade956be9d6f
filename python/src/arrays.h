// Views of NumPy arrays and torch tensors, without a copy and without either library's headers.
#pragma once

#include "logitkit/tensor.h"
#include "module.h"

namespace logitkit::python {

nb::handle numpy_array_type();

bool is_numpy_array(nb::handle object);

// `object` is a NumPy array or a torch tensor. The view lasts while it lives and keeps its memory.
// Errors name `op` and `argument`.
View read_array(const char* op, const char* argument, nb::handle object);

// A shape, or strides, with each number multiplied by `factor`.
nb::tuple as_tuple(const Dims& dims, int64_t factor = 1);

// torch's current stream on a GPU. A tensor must have been read first.
void* current_torch_stream(Device device);

}  // namespace logitkit::python
