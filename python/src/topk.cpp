#include "logitkit/topk.h"

#include "invocation.h"

namespace logitkit::python {
namespace {

void forward(Invocation& call) {
  call.run(topk, call.input("input"), call.get<int64_t>("k"), call.output("values"),
           call.output("indices"), call.get<int>("dim"));
}

void backward(Invocation& call) {
  call.run(topk_backward, call.input("indices"), call.input("upstream"), call.gradient_of_unsaved(),
           call.get<int>("dim"));
}

const Binding kBindings[] = {{"topk", forward},
                             {"topk_backward", backward},
                             {"max_backward", backward},
                             {"min_backward", backward}};

}  // namespace
}  // namespace logitkit::python
