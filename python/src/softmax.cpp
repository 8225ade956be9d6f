#include "logitkit/softmax.h"

#include "invocation.h"

namespace logitkit::python {
namespace {

template <auto kFunction>
void forward(Invocation& call) {
  call.run(kFunction, call.input("input"), call.output("out"), call.get<int>("dim"));
}

void reduce(Invocation& call) {
  call.run(logsumexp, call.input("input"), call.output("out", {.keepdim = call.flag("keepdim")}),
           call.get<int>("dim"));
}

template <auto kFunction>
void backward(Invocation& call) {
  call.run(kFunction, call.input("input"), call.input("upstream"), call.gradient("input_grad"),
           call.get<int>("dim"));
}

const Binding kBindings[] = {{"softmax", forward<softmax>},
                             {"softmax_backward", backward<softmax_backward>},
                             {"log_softmax", forward<log_softmax>},
                             {"log_softmax_backward", backward<log_softmax_backward>},
                             {"logsumexp", reduce},
                             {"logsumexp_backward", backward<logsumexp_backward>}};

}  // namespace
}  // namespace logitkit::python
