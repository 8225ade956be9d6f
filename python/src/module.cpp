#include "module.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <exception>
#include <new>
#include <vector>

#include "interpreter_exit.h"
#include "logitkit/error.h"
#include "metal.h"

namespace logitkit::python {
namespace {

std::vector<void (*)(nb::module_&)>& binders() {
  static std::vector<void (*)(nb::module_&)> all;
  return all;
}

void raise_as(const char* class_name, const Error& error) {
  const ErrorFacts& facts = error.facts();
  const nb::object type = nb::module_::import_("logitkit._errors").attr(class_name);
  const nb::object raised =
      call_python(type, error.what(), facts.op, facts.argument, nb::tuple(nb::cast(facts.position)),
                  facts.value, facts.bound);
  PyErr_SetObject(type.ptr(), raised.ptr());
}

// Rethrows every exception that is not one of the library's.
void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  // When Python ends a thread, the unwinding also arrives here, without an exception.
  sleep_if_python_is_exiting();
  raise_interrupt_of_launcher();
  try {
    std::rethrow_exception(thrown);
  } catch (const IndexError& error) {
    raise_as("IndexError", error);
  } catch (const TypeError& error) {
    raise_as("TypeError", error);
  } catch (const ValueError& error) {
    raise_as("ValueError", error);
  } catch (const DeviceError& error) {
    raise_as("DeviceError", error);
  }
}

}  // namespace

Bindings::Bindings(void (*bind)(nb::module_&)) { binders().push_back(bind); }

void set_python_error() noexcept {
  try {
    translate(std::current_exception(), nullptr);
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const nb::cast_error&) {
    PyErr_SetString(PyExc_TypeError, "A setting is too large a number, or is not valid Unicode.");
  } catch (const std::bad_alloc& error) {
    PyErr_SetString(PyExc_MemoryError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
}

}  // namespace logitkit::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  nanobind::register_exception_translator(logitkit::python::translate);
  for (const auto bind : logitkit::python::binders()) bind(module);
}
