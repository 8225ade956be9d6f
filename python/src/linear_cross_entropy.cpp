#include "ops/linear_cross_entropy.h"

#include "cross_entropy.h"
#include "lent.h"
#include "token_logprobs.h"

namespace logitkit::python {
namespace {

DType float_dtype(std::string_view name) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat64}) {
    if (name == dtype_name(dtype)) return dtype;
  }
  return DType::kFloat32;
}

// `given` is the package's Head.
LinearHead read_head(Invocation& call, nb::handle given, Matmul& matmul) {
  LinearHead head{call.input("input", given.attr("input")),
                  call.input("linear_weight", given.attr("linear_weight"))};
  head.options = {
      .linear_bias = call.optional_input("linear_bias", given.attr("linear_bias")),
      .workspace_bytes = nb::cast<std::optional<int64_t>>(given.attr("workspace_bytes")),
      .matmul = &matmul};
  if (const nb::object name = given.attr("logits_dtype"); !name.is_none()) {
    head.options.logits_dtype = float_dtype(nb::cast<std::string_view>(name));
  }
  const nb::object grads = given.attr("grads");
  head.grads = {call.optional_output("input_grad", grads[0]),
                call.optional_output("linear_weight_grad", grads[1]),
                call.optional_output("linear_bias_grad", grads[2])};
  return head;
}

// Without `loss` this is autograd's backward call.
void run_loss(nb::handle head, nb::handle target, nb::handle weight, nb::handle normalizer,
              const LossOptions& given, nb::handle loss, nb::handle stats, nb::handle upstream,
              nb::handle ranks) {
  const char* op = lasting_name(std::get<0>(given));
  Invocation call(op);
  LentMatmul matmul(head.attr("products"));
  LinearCrossEntropyRequest request{read_head(call, head, matmul), call.input("target", target),
                                    call.optional_output("loss", loss),
                                    call.number_or_input("upstream", upstream)};
  if (!request.loss) call.discard_faults();
  if (!stats.is_none()) {
    request.stats = {call.output("counted", stats[0]), call.output("correct", stats[1]),
                     call.output("entropy", stats[2])};
  }
  const std::optional<VocabularyShard> shard = lent_shard(ranks);
  if (shard) request.head.shard = &*shard;
  const CrossEntropyOptions options = read_loss_options(call, op, given, weight, normalizer);
  call.run([&](Context& context) { linear_cross_entropy_call(context, op, request, options); });
}

void run_logprobs(nb::handle given, nb::handle ids_array, const LogprobsOptions& options,
                  nb::handle logprobs, nb::handle entropy) {
  Invocation call("linear_token_logprobs");
  LentMatmul matmul(given.attr("products"));
  const LinearHead head = read_head(call, given, matmul);
  const ConstView ids = call.input("ids", ids_array);
  const TokenLogprobs results = read_results(call, logprobs, entropy);
  call.run([&](Context& context) {
    linear_token_logprobs(context, head.input, head.weight, ids, results, read_options(options),
                          head.options);
  });
}

void run_logprobs_backward(nb::handle given, nb::handle ids_array, const LogprobsOptions& options,
                           nb::handle of_logprobs, nb::handle of_entropy) {
  Invocation call("linear_token_logprobs");
  LentMatmul matmul(given.attr("products"));
  const LinearHead head = read_head(call, given, matmul);
  const ConstView ids = call.input("ids", ids_array);
  const TokenLogprobsUpstream upstream = read_upstream(call, of_logprobs, of_entropy);
  call.run([&](Context& context) {
    linear_token_logprobs_backward(context, head.input, head.weight, ids, upstream, head.grads,
                                   read_options(options), head.options);
  });
}

const Bindings kBindings([](nb::module_& module) {
  module.def("linear_cross_entropy", run_loss, nb::arg("head"), nb::arg("target"),
             nb::arg("weight").none(), nb::arg("normalizer").none(), nb::arg("options"),
             nb::arg("loss").none(), nb::arg("stats").none(), nb::arg("upstream") = 1.0,
             nb::arg("ranks") = nb::none());
  module.def("linear_token_logprobs", run_logprobs, nb::arg("head"), nb::arg("ids"),
             nb::arg("options"), nb::arg("logprobs"), nb::arg("entropy").none());
  module.def("linear_token_logprobs_backward", run_logprobs_backward, nb::arg("head"),
             nb::arg("ids"), nb::arg("options"), nb::arg("of_logprobs").none(),
             nb::arg("of_entropy").none());
});

}  // namespace
}  // namespace logitkit::python
