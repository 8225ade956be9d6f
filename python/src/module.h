// The extension module. Each operator's file adds its own functions to it.
#pragma once

#include <nanobind/nanobind.h>

namespace logitkit::python {

namespace nb = nanobind;

// Define one at namespace scope; `bind` runs when the module is imported.
struct Bindings {
  explicit Bindings(void (*bind)(nb::module_& module));
};

}  // namespace logitkit::python
