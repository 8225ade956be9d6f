#include "logitkit/argmax.h"

#include "invocation.h"

namespace logitkit::python {
namespace {

template <auto kFunction>
void search(Invocation& call) {
  call.run(kFunction, call.input("input"), call.output("out", {.keepdim = call.flag("keepdim")}),
           call.optional<int>("dim"));
}

template <auto kFunction>
void extreme(Invocation& call) {
  const OutputOptions options{.keepdim = call.flag("keepdim")};
  call.run(kFunction, call.input("input"), call.output("values", options),
           call.output("indices", options), call.get<int>("dim"));
}

const Binding kBindings[] = {{"argmax", search<argmax>},
                             {"argmin", search<argmin>},
                             {"count_nan", search<count_nan>},
                             {"max", extreme<max>},
                             {"min", extreme<min>}};

}  // namespace
}  // namespace logitkit::python
