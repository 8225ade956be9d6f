#include "logitkit/check_indices.h"

#include <nanobind/stl/optional.h>

#include "invocation.h"

namespace logitkit::python {
namespace {

void check(nb::handle ids, int64_t size, std::optional<int64_t> ignore_index) {
  Invocation call("check_indices");
  const ConstView view = call.input("ids", ids);
  call.run([&](Context& context) { check_indices(context, view, size, {ignore_index}); });
}

const Bindings kBindings([](nb::module_& module) {
  module.def("check_indices", check, nb::arg("ids"), nb::arg("size"),
             nb::arg("ignore_index").none());
});

}  // namespace
}  // namespace logitkit::python
