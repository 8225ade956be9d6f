// The extension module. Each file adds its own functions to it.
#pragma once

#include <nanobind/nanobind.h>

namespace logitkit::python {

namespace nb = nanobind;

// Define one at namespace scope; `bind` runs when the module is imported.
struct Bindings {
  explicit Bindings(void (*bind)(nb::module_& module));
};

// Inside a catch block: makes the exception Python's current error.
void set_python_error() noexcept;

// Imports a module once and keeps it in `cache`. A static with an initializer could deadlock:
// importing may release the GIL, and another thread would then wait for the static while holding
// it.
inline nb::handle imported(nb::handle& cache, const char* name) {
  if (!cache) cache = nb::module_::import_(name).release();
  return cache;
}

}  // namespace logitkit::python
