#include "logitkit/argmax.h"

#include <nanobind/stl/optional.h>

#include "invocation.h"

namespace logitkit::python {
namespace {

template <class Function>
void define_search(nb::module_& module, const char* op, Function function) {
  const auto search = [=](nb::handle input, nb::handle out, std::optional<int> dim) {
    Invocation call(op);
    const ConstView from = call.input("input", input);
    const View to = call.output("out", out);
    call.run([&](Context& context) { function(context, from, to, dim); });
  };
  module.def(op, search, nb::arg("input"), nb::arg("out"), nb::arg("dim").none());
}

template <class Function>
void define_extreme(nb::module_& module, const char* op, Function function) {
  const auto extreme = [=](nb::handle input, nb::handle values, nb::handle indices, int dim) {
    Invocation call(op);
    const ConstView from = call.input("input", input);
    const View to_values = call.output("values", values);
    const View to_indices = call.output("indices", indices);
    call.run([&](Context& context) { function(context, from, to_values, to_indices, dim); });
  };
  module.def(op, extreme, nb::arg("input"), nb::arg("values"), nb::arg("indices"), nb::arg("dim"));
}

const Bindings kBindings([](nb::module_& module) {
  define_search(module, "argmax", argmax);
  define_search(module, "argmin", argmin);
  define_search(module, "count_nan", count_nan);
  define_extreme(module, "max", max);
  define_extreme(module, "min", min);
});

}  // namespace
}  // namespace logitkit::python
