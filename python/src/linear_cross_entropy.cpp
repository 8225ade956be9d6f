#include "ops/linear_cross_entropy.h"

#include "callbacks.h"
#include "core/device_types.h"
#include "interpreter_exit.h"
#include "losses.h"
#include "torch.h"

namespace logitkit::python {
namespace {

nb::handle torch_head() {
  static nb::handle module;
  return imported(module, "logitkit._torch.head");
}

// Casts the head's tensors if autocast asks for it, and returns the Matmul that multiplies them.
nb::object prepare_matmul(Invocation& call) {
  static nb::handle numpy_head;
  if (!call.has_tensors()) return imported(numpy_head, "logitkit._head").attr("NUMPY_MATMUL");
  if (const nb::handle autocast = call.object("autocast"); !autocast.is_none()) {
    for (const char* name : {"input", "linear_weight", "linear_bias"}) {
      const nb::handle tensor = call.object(name);
      if (tensor.is_none()) continue;
      call.replace(name, call_python(torch_head().attr("autocast_to"), tensor, autocast));
    }
  }
  const ConstView& input = call.input("input");
  return call_python(torch_head().attr("matmul_for"),
                     kDeviceTypes[static_cast<int>(input.device.type)].name,
                     loaded_torch()->dtypes[static_cast<int>(input.dtype)]);
}

struct Head {
  explicit Head(Invocation& call)
      : matmul(prepare_matmul(call)),
        operands{call.input("input"),
                 call.input("linear_weight"),
                 {.linear_bias = call.optional_input("linear_bias"),
                  .logits_dtype = call.dtype("logits_dtype"),
                  .workspace_bytes = call.optional<int64_t>("workspace_bytes"),
                  .matmul = &matmul}} {}

  // Asks for the gradient of each tensor whose flag "<name><suffix>" is set.
  void add_gradients(Invocation& call, const std::string& suffix) {
    LinearGrads& grads = operands.grads;
    if (call.flag("input" + suffix)) grads.input = call.output("input_grad");
    if (call.flag("linear_weight" + suffix)) {
      OutputOptions options;
      if (call.flag("half_weight_grad")) options.dtype = operands.weight.dtype;
      grads.linear_weight = call.output("linear_weight_grad", options);
    }
    if (call.flag("linear_bias" + suffix)) grads.linear_bias = call.output("linear_bias_grad");
  }

  PythonMatmul matmul;
  LinearHead operands;
};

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
