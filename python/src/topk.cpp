#include "logitkit/topk.h"

#include "invocation.h"

namespace logitkit::python {
namespace {

void forward(nb::handle input, int64_t k, nb::handle values, nb::handle indices, int dim) {
  Invocation call("topk");
  const ConstView from = call.input("input", input);
  const View to_values = call.output("values", values);
  const View to_indices = call.output("indices", indices);
  call.run([&](Context& context) { topk(context, from, k, to_values, to_indices, dim); });
}

void backward(nb::handle indices, nb::handle upstream, nb::handle grad, int dim) {
  Invocation call("topk_backward");
  const ConstView picks = call.input("indices", indices);
  const ConstView from = call.input("upstream", upstream);
  const View to = call.output("grad", grad);
  call.run([&](Context& context) { topk_backward(context, picks, from, to, dim); });
}

const Bindings kBindings([](nb::module_& module) {
  module.def("topk", forward, nb::arg("input"), nb::arg("k"), nb::arg("values"), nb::arg("indices"),
             nb::arg("dim"));
  module.def("topk_backward", backward, nb::arg("indices"), nb::arg("upstream"), nb::arg("grad"),
             nb::arg("dim"));
});

}  // namespace
}  // namespace logitkit::python
