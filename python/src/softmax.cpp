#include "logitkit/softmax.h"

#include "invocation.h"

namespace logitkit::python {
namespace {

// With `upstream` it is the backward call, and `out` is the gradient.
template <class Forward, class Backward>
void define(nb::module_& module, const char* op, Forward forward, Backward backward) {
  const auto run = [=](nb::handle input, nb::handle out, int dim, nb::handle upstream) {
    Invocation call(op);
    const ConstView from = call.input("input", input);
    const View to = call.output("out", out);
    const std::optional<ConstView> seed = call.optional_input("upstream", upstream);
    call.run([&](Context& context) {
      if (seed) return backward(context, from, *seed, to, dim);
      forward(context, from, to, dim);
    });
  };
  module.def(op, run, nb::arg("input"), nb::arg("out"), nb::arg("dim"),
             nb::arg("upstream") = nb::none());
}

const Bindings kBindings([](nb::module_& module) {
  define(module, "softmax", softmax, softmax_backward);
  define(module, "log_softmax", log_softmax, log_softmax_backward);
  define(module, "logsumexp", logsumexp, logsumexp_backward);
});

}  // namespace
}  // namespace logitkit::python
