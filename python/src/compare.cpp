#include "logitkit/compare.h"

#include "invocation.h"

namespace logitkit::python {
namespace {

const Binding kCompare("compare", [](Invocation& call) {
  const ConstView& actual = call.input("actual");
  const ConstView& golden = call.input("golden");
  const CompareOptions options{.rule = static_cast<CompareRule>(call.get<int>("rule")),
                               .atol = call.optional<double>("atol"),
                               .rtol = call.optional<double>("rtol"),
                               .equal_nan = call.flag("equal_nan")};
  Comparison found;
  call.run([&](Context& context) { found = compare(context, actual, golden, options); });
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
  call.set_result("fields", fields);
});

}  // namespace
}  // namespace logitkit::python
