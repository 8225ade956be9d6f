#include "logitkit/compare.h"

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "ops/call.h"
#include "rules/compare.h"

namespace logitkit {
namespace {

// The default limits for a dtype: torch.testing's tolerances, and CANN Bench's threshold.
struct Precision {
  double atol;
  double rtol;
  double threshold;
};

// CANN Bench's limit on the largest relative error is this multiple of its limit on the mean.
constexpr double kMareFactor = 10.0;

Precision precision_of(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16:
      return {1e-5, 1.6e-2, 0x1p-7};
    case DType::kFloat16:
      return {1e-5, 1e-3, 0x1p-10};
    case DType::kFloat32:
      return {1e-5, 1.3e-6, 0x1p-13};
    case DType::kFloat64:
      return {1e-7, 1e-7, 0x1p-13};
    default:
      return {};
  }
}

Precision coarser_precision(DType a, DType b) {
  return std::max(precision_of(a), precision_of(b),
                  [](const Precision& x, const Precision& y) { return x.rtol < y.rtol; });
}

// The dtype that the kernels read the tensor as.
DType check_side(const Call& call, const char* name, const ConstView& view) {
  call.check_view(name, view);
  if (view.dtype == DType::kBool) return DType::kUInt8;
  if (!is_float(view.dtype) && !is_integer(view.dtype)) {
    call.fail<TypeError>(name, text(view.dtype),
                         text(name, " is ", view.dtype,
                              ", but must be float32, float16, bfloat16, float64, an integer type "
                              "or bool."));
  }
  return view.dtype;
}

void check_tolerance(const Call& call, const char* name, std::optional<double> value,
                     CompareRule rule) {
  if (!value) return;
  if (rule == CompareRule::kCann) {
    call.fail(name, *value,
              text(name, " is ", *value, ", but the rule \"cann\" has its own thresholds. Leave ",
                   name, " out, or use the rule \"close\"."));
  }
  if (!(std::isfinite(*value) && *value >= 0)) {
    call.fail(name, *value, text(name, " is ", *value, ", but must be finite and at least 0."));
  }
}

Tolerance check_options(const Call& call, const CompareOptions& options,
                        const Precision& precision) {
  if (options.rule != CompareRule::kClose && options.rule != CompareRule::kCann) {
    const auto rule = static_cast<int64_t>(options.rule);
    call.fail("rule", rule, text("rule is ", rule, ", but must be close (0) or cann (1)."));
  }
  check_tolerance(call, "atol", options.atol, options.rule);
  check_tolerance(call, "rtol", options.rtol, options.rule);
  if (options.rule == CompareRule::kCann) {
    const double limit = kMareFactor * precision.threshold;
    return {limit * kRelativeErrorFloor, limit, options.equal_nan};
  }
  return {options.atol.value_or(precision.atol), options.rtol.value_or(precision.rtol),
          options.equal_nan};
}

Comparison summarize(const Differences& found, const Dims& shape) {
  const int64_t count = element_count(shape);
  if (count == 0) return {};
  Dims worst_index = shape;
  int64_t index = found.worst;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    worst_index[axis] = index % shape[axis];
    index /= shape[axis];
  }
  return {.passed = found.mismatches == 0,
          .mere = found.relative_sum / static_cast<double>(count),
          .mare = found.max_relative,
          .max_abs = found.max_absolute,
          .worst_index = worst_index,
          .count = count,
          .mismatch_count = found.mismatches,
          .nan_count = found.actual_nans,
          .inf_count = found.actual_infinities,
          .golden_nan_count = found.golden_nans,
          .golden_inf_count = found.golden_infinities};
}

}  // namespace

Comparison compare(Context& context, const ConstView& actual, const ConstView& golden,
                   const CompareOptions& options) {
  Call call(context, "compare");
  const DType actual_dtype = check_side(call, "actual", actual);
  const DType golden_dtype = check_side(call, "golden", golden);
  if (actual.shape != golden.shape) {
    call.fail("actual", text(actual.shape),
              text("actual has shape ", actual.shape, ", but golden has shape ", golden.shape,
                   ". They must be equal: nothing is broadcast."));
  }
  if (call.is_capturing()) {
    call.fail("stream", {}, "the stream is capturing a graph. Compare after the graph has run.");
  }
  const Precision precision = coarser_precision(actual_dtype, golden_dtype);
  const CompareProblem problem{{memory_of(actual), memory_of(golden)},
                               {actual_dtype, golden_dtype},
                               fold_layout<2>(actual.shape, {actual.strides, golden.strides}),
                               check_options(call, options, precision)};
  const Differences found = call.run(&Backend::compare, problem);
  Comparison result = summarize(found, actual.shape);
  if (options.rule == CompareRule::kCann && !problem.both_integers()) {
    result.passed =
        result.mere < precision.threshold && result.mare < kMareFactor * precision.threshold;
  }
  return result;
}

}  // namespace logitkit
