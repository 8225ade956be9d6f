// torch's "mps" as a Metal device. logitkit/_torch/metal.py does the launching.
//
// A buffer's handle is the Python object of a tensor's storage. torch keeps one such object for as
// long as the storage lives, so the handle of an argument needs no reference of its own.
#pragma once

#include "logitkit/c_api.h"
#include "logitkit/tensor.h"
#include "module.h"

namespace logitkit::python {

// The tests set it, to run the launcher on the host stand-in. Guarded by the GIL.
extern bool cpu_stands_in_for_metal;

const lk_metal_launcher& torch_launcher();

// These need the GIL. The first throws KeyboardInterrupt if one has made a step of the launcher
// fail.
void raise_interrupt_of_launcher();
void warn_once_of_a_fallback();
void locate_on_metal(nb::handle tensor, View& view);
nb::object metal_tensor(const ConstView& view);

}  // namespace logitkit::python
