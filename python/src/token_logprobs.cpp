#include "losses.h"

namespace logitkit::python {
namespace {

const Binding kForward("token_logprobs", [](Invocation& call) {
  call.run(token_logprobs, call.input("logits"), call.input("ids"), logprobs_outputs(call),
           read_logprobs_options(call));
});

const Binding kBackward("token_logprobs_backward", [](Invocation& call) {
  call.run(token_logprobs_backward, call.input("logits"), call.input("ids"),
           read_logprobs_upstream(call), call.gradient("logits_grad"), read_logprobs_options(call));
});

}  // namespace

TokenLogprobsOptions read_logprobs_options(Invocation& call) {
  return {.temperature = call.get<double>("temperature"),
          .logit_scale = call.get<double>("logit_scale"),
          .softcap = call.optional<double>("softcap"),
          .ignore_index = call.get<int64_t>("ignore_index"),
          .support = call.optional_input("support")};
}

TokenLogprobs logprobs_outputs(Invocation& call) {
  TokenLogprobs outputs{call.output("logprobs")};
  if (call.flag("entropy") || call.flag("return_stats")) outputs.entropy = call.output("entropy");
  if (call.flag("return_stats")) {
    outputs.is_top1 = call.output("is_top1");
    outputs.mean_logit = call.output("mean_logit");
    outputs.log_sum_sq_probs = call.output("log_sum_sq_probs");
  }
  return outputs;
}

// Autograd passes None for a result that the loss did not use.
TokenLogprobsUpstream read_logprobs_upstream(Invocation& call) {
  const auto read = [&](const char* name) -> std::optional<NumberOrView> {
    return call.optional_input(name);
  };
  return {read("upstream").value_or(0.0), read("entropy_upstream"), read("mean_logit_upstream"),
          read("log_sum_sq_probs_upstream")};
}

}  // namespace logitkit::python
