#include "token_logprobs.h"

namespace logitkit::python {
namespace {

void forward(nb::handle logits_array, nb::handle ids_array, const LogprobsOptions& given,
             nb::handle logprobs, nb::handle entropy) {
  Invocation call("token_logprobs");
  const ConstView logits = call.input("logits", logits_array);
  const ConstView ids = call.input("ids", ids_array);
  const TokenLogprobs results = read_results(call, logprobs, entropy);
  call.run([&](Context& context) {
    token_logprobs(context, logits, ids, results, read_options(given));
  });
}

void backward(nb::handle logits_array, nb::handle ids_array, const LogprobsOptions& given,
              nb::handle of_logprobs, nb::handle of_entropy, nb::handle grad_array) {
  Invocation call("token_logprobs");
  const ConstView logits = call.input("logits", logits_array);
  const ConstView ids = call.input("ids", ids_array);
  const TokenLogprobsUpstream upstream = read_upstream(call, of_logprobs, of_entropy);
  const View grad = call.output("grad", grad_array);
  call.run([&](Context& context) {
    token_logprobs_backward(context, logits, ids, upstream, grad, read_options(given));
  });
}

const Bindings kBindings([](nb::module_& module) {
  module.def("token_logprobs", forward, nb::arg("logits"), nb::arg("ids"), nb::arg("options"),
             nb::arg("logprobs"), nb::arg("entropy").none());
  module.def("token_logprobs_backward", backward, nb::arg("logits"), nb::arg("ids"),
             nb::arg("options"), nb::arg("of_logprobs").none(), nb::arg("of_entropy").none(),
             nb::arg("grad"));
});

}  // namespace
}  // namespace logitkit::python
