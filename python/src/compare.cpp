#include "logitkit/compare.h"

#include <nanobind/stl/optional.h>

#include "invocation.h"

namespace logitkit::python {
namespace {

using Fields = nb::typed<nb::dict, nb::str, nb::any>;

Fields compare_arrays(nb::handle actual, nb::handle golden, int rule, std::optional<double> atol,
                      std::optional<double> rtol, bool equal_nan) {
  Invocation call("compare");
  const ConstView actual_view = call.input("actual", actual);
  const ConstView golden_view = call.input("golden", golden);
  Comparison found;
  call.run([&](Context& context) {
    found = compare(context, actual_view, golden_view,
                    {static_cast<CompareRule>(rule), atol, rtol, equal_nan});
  });
  nb::list worst_index;
  for (const int64_t index : found.worst_index) worst_index.append(index);
  nb::dict fields;
  fields["passed"] = found.passed;
  fields["mere"] = found.mere;
  fields["mare"] = found.mare;
  fields["max_abs"] = found.max_abs;
  fields["worst_index"] = nb::tuple(worst_index);
  fields["count"] = found.count;
  fields["mismatch_count"] = found.mismatch_count;
  fields["nan_count"] = found.nan_count;
  fields["inf_count"] = found.inf_count;
  fields["golden_nan_count"] = found.golden_nan_count;
  fields["golden_inf_count"] = found.golden_inf_count;
  return fields;
}

const Bindings kBindings([](nb::module_& module) {
  module.def("compare", compare_arrays, nb::arg("actual"), nb::arg("golden"), nb::arg("rule"),
             nb::arg("atol").none(), nb::arg("rtol").none(), nb::arg("equal_nan"));
});

}  // namespace
}  // namespace logitkit::python
