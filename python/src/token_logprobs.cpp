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
          .ignore_index = call.get<int64_t>("ignore_index")};
}

TokenLogprobs logprobs_outputs(Invocation& call) {
  TokenLogprobs outputs{call.output("logprobs")};
  if (call.flag("entropy")) outputs.entropy = call.output("entropy");
  return outputs;
}

// Autograd passes None for a result that the loss did not use.
TokenLogprobsUpstream read_logprobs_upstream(Invocation& call) {
  TokenLogprobsUpstream upstream{0.0};
  if (const auto of_logprobs = call.optional_input("upstream")) upstream.logprobs = *of_logprobs;
  if (const auto of_entropy = call.optional_input("entropy_upstream"))
    upstream.entropy = *of_entropy;
  return upstream;
}

}  // namespace logitkit::python
