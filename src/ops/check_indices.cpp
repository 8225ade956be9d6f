#include "logitkit/check_indices.h"

#include "core/text.h"
#include "ops/call.h"
#include "ops/id_error.h"
#include "problems/check_indices.h"

namespace logitkit {
namespace {

void raise_bad_index(const Fault& fault) {
  raise_id_error(fault, text("the range [0, ", fault.site.bound, ")"),
                 ignore_index_advice(fault, "ids"));
}

}  // namespace

void check_indices(Context& context, const ConstView& ids, int64_t size,
                   const CheckIndicesOptions& options) {
  Call call(context, "check_indices");
  call.check_view("ids", ids);
  call.check_integer("ids", ids);
  if (size < 0) call.fail("size", size, text("size is ", size, ", but must be at least 0."));

  const FaultSite site{.raise = raise_bad_index,
                       .has_ignore_index = options.ignore_index.has_value(),
                       .ignore_index = options.ignore_index.value_or(0),
                       .bound = size};
  const CheckIndicesProblem problem{memory_of(ids), ids.dtype,
                                    fold_layout<1>(ids.shape, {ids.strides}),
                                    id_range(site, ids.dtype), call.fault_sink("ids", ids, site)};
  call.run(&Backend::check_indices, problem);
  call.finish();
}

}  // namespace logitkit
