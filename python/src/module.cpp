#include "module.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <exception>
#include <vector>

#include "interpreter_exit.h"
#include "logitkit/error.h"

namespace logitkit::python {
namespace {

std::vector<void (*)(nb::module_&)>& binders() {
  static std::vector<void (*)(nb::module_&)> all;
  return all;
}

void set_python_error(const char* class_name, const Error& error) {
  const PythonCallback python;
  const ErrorFacts& facts = error.facts();
  const nb::object type = nb::module_::import_("logitkit._errors").attr(class_name);
  const nb::object raised =
      python.call(type, error.what(), facts.op, facts.argument, nb::tuple(nb::cast(facts.position)),
                  facts.value, facts.bound);
  PyErr_SetObject(type.ptr(), raised.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  // nanobind also comes here, with no exception, when it has caught a thread that Python is ending.
  sleep_if_python_is_exiting();
  try {
    std::rethrow_exception(thrown);
  } catch (const IndexError& error) {
    set_python_error("IndexError", error);
  } catch (const TypeError& error) {
    set_python_error("TypeError", error);
  } catch (const ValueError& error) {
    set_python_error("ValueError", error);
  } catch (const DeviceError& error) {
    set_python_error("DeviceError", error);
  }
}

}  // namespace

Bindings::Bindings(void (*bind)(nb::module_&)) { binders().push_back(bind); }

}  // namespace logitkit::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  nanobind::register_exception_translator(logitkit::python::translate);
  for (const auto bind : logitkit::python::binders()) bind(module);
}
