#include "ops/linear_cross_entropy.h"

#include "head.h"
#include "losses.h"

namespace logitkit::python {
namespace {

template <bool kIsShard, bool kIsBackward>
void loss(Invocation& call) {
  Head head(call);
  if (kIsBackward || call.flag("is_recorded")) {
    head.add_gradients(call, kIsBackward ? "_needs_grad" : "_grad_is_early");
  }
  LinearCrossEntropyRequest request{head.operands, call.input("target")};
  if constexpr (kIsBackward) {
    request.upstream = call.input("upstream");
  } else {
    request.loss = call.output("loss", {.dtype = call.dtype("out_dtype")});
    if (call.flag("return_stats")) {
      request.stats = {call.output("counted"), call.output("correct"), call.output("entropy")};
    }
  }
  const auto shard = kIsShard ? std::optional(shard_of(call.object("ranks"))) : std::nullopt;
  if (shard) request.head.shard = &*shard;
  call.run(linear_cross_entropy_call, call.op(), request, read_loss_options(call));
}

void logprobs(Invocation& call) {
  const Head head(call);
  call.run(linear_token_logprobs, head.operands.input, head.operands.weight, call.input("ids"),
           logprobs_outputs(call), read_logprobs_options(call), head.operands.options);
}

void logprobs_backward(Invocation& call) {
  Head head(call);
  head.add_gradients(call, "_needs_grad");
  call.run(linear_token_logprobs_backward, head.operands.input, head.operands.weight,
           call.input("ids"), read_logprobs_upstream(call), head.operands.grads,
           read_logprobs_options(call), head.operands.options);
}

const Binding kBindings[] = {{"linear_cross_entropy", loss<false, false>},
                             {"linear_cross_entropy_backward", loss<false, true>},
                             {"vocab_parallel_linear_cross_entropy", loss<true, false>},
                             {"vocab_parallel_linear_cross_entropy_backward", loss<true, true>},
                             {"linear_token_logprobs", logprobs},
                             {"linear_token_logprobs_backward", logprobs_backward}};

}  // namespace
}  // namespace logitkit::python
