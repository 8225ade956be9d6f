#include "ops/sample.h"

#include <nanobind/stl/string_view.h>

#include <type_traits>

#include "invocation.h"

namespace logitkit::python {
namespace {

template <class T>
PerRow<T> per_row(Invocation& call, const char* name, nb::handle value) {
  if (!PyFloat_Check(value.ptr()) && !PyLong_Check(value.ptr())) return call.input(name, value);
  // The package passes a seed or a step as the int64 with the same bits.
  return static_cast<T>(nb::cast<std::conditional_t<std::is_integral_v<T>, int64_t, T>>(value));
}

// `given` holds the fields of the package's SampleSettings.
SampleOptions read_options(Invocation& call, const nb::tuple& given, bool flags) {
  const auto bits = [&](const char* name, nb::handle value) {
    return value.is_none() ? std::nullopt : std::optional(per_row<uint64_t>(call, name, value));
  };
  return {.seed = bits("seed", given[0]),
          .step = bits("step", given[1]),
          .on_invalid = flags ? OnInvalid::kFlag : OnInvalid::kRaise,
          .temperature = per_row<double>(call, "temperature", given[2]),
          .top_k = per_row<int64_t>(call, "top_k", given[3]),
          .top_p = per_row<double>(call, "top_p", given[4]),
          .min_p = per_row<double>(call, "min_p", given[5]),
          .bias_ids = call.optional_input("logit_bias", given[9]),
          .bias_values = call.optional_input("logit_bias", given[10]),
          .allowed = call.optional_input("allowed", given[11]),
          .prompt_ids = call.optional_input("prompt_ids", given[12]),
          .output_ids = call.optional_input("output_ids", given[13]),
          .repetition_penalty = per_row<double>(call, "repetition_penalty", given[6]),
          .presence_penalty = per_row<double>(call, "presence_penalty", given[7]),
          .frequency_penalty = per_row<double>(call, "frequency_penalty", given[8])};
}

// `results` is the probabilities, the tokens, or the five fields of the package's SampleResult.
void run(std::string_view name, nb::handle logits, const nb::tuple& settings, bool flags,
         const nb::sequence& results) {
  const char* op = lasting_name(name);
  Invocation call(op);
  const ConstView from = call.input("logits", logits);
  const SampleOptions options = read_options(call, settings, flags);
  const auto result = [&](int i) { return call.output("result", results[i]); };
  SampleTargets targets{.counts_steps = name == "Sampler"};
  if (name == "sampling_probs") {
    targets.probs = result(0);
  } else if (nb::len(results) == 1) {
    targets.outputs = SampleOutputs{result(0)};
  } else {
    targets.outputs = SampleOutputs{result(0), result(1), result(2), result(3), result(4)};
  }
  call.run([&](Context& context) {
    Call claimed(context, op);
    run_sample(claimed, from, targets, options);
  });
}

const Bindings kBindings([](nb::module_& module) {
  module.def("sample", run, nb::arg("op"), nb::arg("logits"), nb::arg("settings"), nb::arg("flags"),
             nb::arg("results"));
});

}  // namespace
}  // namespace logitkit::python
