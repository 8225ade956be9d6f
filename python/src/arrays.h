// Views of NumPy arrays and torch tensors, without a copy and without either library's headers.
#pragma once

#include "logitkit/tensor.h"
#include "module.h"

namespace logitkit::python {

struct Array {
  View view;
  bool writable;
  bool is_tensor;
};

// The view lasts while `object` lives and keeps its memory. Errors name `op` and `argument`.
Array read_array(const char* op, const char* argument, nb::handle object);

// torch's current stream on a GPU. A tensor must have been read first.
void* current_torch_stream(Device device);

}  // namespace logitkit::python
