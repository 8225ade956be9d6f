#include "logitkit/compare.h"

#include "c_api/entry.h"

using namespace logitkit;
using namespace logitkit::c_api;

void lk_compare_options_init(lk_compare_options* options, size_t size) {
  initialize(options, size, {});
}

void lk_comparison_init(lk_comparison* comparison, size_t size) {
  initialize(comparison, size, {});
}

lk_status lk_compare(lk_context* context, const lk_const_view* actual, const lk_const_view* golden,
                     lk_comparison* comparison, const lk_compare_options* options) {
  return enter("compare", [&](const Entry& c) {
    const size_t size = c.sized("comparison", &c.required("comparison", comparison), {}).size;
    initialize(comparison, size, {});  // A call that fails must not leave an earlier verdict.
    const lk_compare_options o = c.sized("options", options, {});
    const Comparison found =
        compare(c.context(context), c.view("actual", actual), c.view("golden", golden),
                {.rule = c.choice("rule", o.rule, CompareRule::kCann),
                 .atol = optional_value(o.atol),
                 .rtol = optional_value(o.rtol),
                 .equal_nan = o.equal_nan});
    initialize(comparison, size,
               {.passed = found.passed,
                .mere = found.mere,
                .mare = found.mare,
                .max_abs = found.max_abs,
                .worst_index = to_c(found.worst_index),
                .count = found.count,
                .mismatch_count = found.mismatch_count,
                .nan_count = found.nan_count,
                .inf_count = found.inf_count,
                .golden_nan_count = found.golden_nan_count,
                .golden_inf_count = found.golden_inf_count});
  });
}
