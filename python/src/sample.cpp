#include "ops/sample.h"

#include "invocation.h"

namespace logitkit::python {
namespace {

template <class T>
std::optional<PerRow<T>> per_row(Invocation& call, const char* name) {
  const auto given = call.number_or_input<T>(name);
  if (!given) return {};
  return std::visit([](const auto& value) { return PerRow<T>(value); }, *given);
}

// A filter that is None keeps its default, with which it does nothing.
SampleOptions read_filters(Invocation& call) {
  SampleOptions options;
  const auto read = [&]<class T>(const char* name, PerRow<T>& filter) {
    if (const auto given = per_row<T>(call, name)) filter = *given;
  };
  read("temperature", options.temperature);
  read("top_k", options.top_k);
  read("top_p", options.top_p);
  read("min_p", options.min_p);
  options.bias_ids = call.optional_input("bias_ids");
  options.bias_values = call.optional_input("bias_values");
  options.allowed = call.optional_input("allowed");
  options.prompt_ids = call.optional_input("prompt_ids");
  options.output_ids = call.optional_input("output_ids");
  read("repetition_penalty", options.repetition_penalty);
  read("presence_penalty", options.presence_penalty);
  read("frequency_penalty", options.frequency_penalty);
  read("no_repeat_ngram_size", options.no_repeat_ngram_size);
  return options;
}

void run(Invocation& call, const SampleTargets& targets, const SampleOptions& options) {
  const ConstView& logits = call.input("logits");
  call.run([&](Context& context) {
    Call claimed(context, call.op());
    run_sample(claimed, logits, targets, options);
  });
}

SampleOptions read_options(Invocation& call) {
  SampleOptions options = read_filters(call);
  options.seed = per_row<uint64_t>(call, "seed");
  options.step = per_row<uint64_t>(call, "step");
  options.on_invalid = call.flag("flags_invalid_rows") ? OnInvalid::kFlag : OnInvalid::kRaise;
  return options;
}

// In transformers' generate an error names the step, and top-k keeps its ties as it does there.
void draw(Invocation& call, const SampleOutputs& outputs, bool in_generate = false) {
  const bool counts_steps = in_generate || call.op() == std::string_view("Sampler");
  run(call, {.outputs = outputs, .counts_steps = counts_steps, .keeps_ties = in_generate},
      read_options(call));
}

// One step of transformers' generate.
const Binding kGenerate("generate",
                        [](Invocation& call) { draw(call, {call.output("tokens")}, true); });

const Binding kVerifyDraft("verify_draft", [](Invocation& call) {
  call.run(verify_draft, call.input("logits"), call.input("draft_ids"), call.output("tokens"),
           call.output("counts"), read_options(call), call.optional_input("draft_probs"));
});

const Binding kSample("sample", [](Invocation& call) { draw(call, {call.output("tokens")}); });

const Binding kSampleWithLogprobs("sample_with_logprobs", [](Invocation& call) {
  draw(call, {.tokens = call.output("tokens"),
              .status = call.output("status"),
              .logprobs = call.output("logprobs"),
              .top_ids = call.output("top_ids", {.shape = {call.get<int64_t>("top_logprobs")}}),
              .top_logprobs = call.output("top_logprobs")});
});

const Binding kSamplingProbs("sampling_probs", [](Invocation& call) {
  run(call, {.probs = call.output("probs")}, read_filters(call));
});

}  // namespace
}  // namespace logitkit::python
