// Views of NumPy arrays and torch tensors, without a copy and without either library's headers.
#pragma once

#include <optional>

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

struct TensorMemory {
  bool is_aligned;
  bool is_complex;
};

// Nothing unless a torch tensor is strided memory on a device that we serve.
std::optional<TensorMemory> find_memory(nb::handle tensor);

// torch's current stream on a GPU. A tensor must have been read first.
void* current_torch_stream(Device device);

}  // namespace logitkit::python
