#include "logitkit/check_indices.h"

#include "invocation.h"

namespace logitkit::python {
namespace {

const Binding kCheckIndices("check_indices", [](Invocation& call) {
  call.run(check_indices, call.input("ids"), call.get<int64_t>("size"),
           CheckIndicesOptions{.ignore_index = call.optional<int64_t>("ignore_index")});
});

}  // namespace
}  // namespace logitkit::python
