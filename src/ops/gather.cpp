#include "logitkit/gather.h"

#include "core/layout.h"
#include "core/text.h"
#include "ops/call.h"
#include "ops/lookup.h"

namespace logitkit {
namespace {

void check_index_shape(const Call& call, const Lookup& lookup, const Dims& table_shape) {
  const Dims& shape = lookup.ids.shape;
  const auto refuse = [&](const std::string& rule) {
    call.fail("index", text(shape),
              text("index has shape ", shape, ", but ", lookup.table_name, " has shape ",
                   table_shape, ". ", rule));
  };
  if (with_an_axis(lookup.ids).rank() != lookup.table.rank()) {
    refuse("They must have the same number of axes.");
  }
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (axis != lookup.axis && shape[axis] > lookup.table.shape[axis]) {
      refuse(text("It may be larger only along dim ", lookup.axis, ", not axis ", axis, "."));
    }
  }
}

Lookup plan(const Call& call, const char* name, const ConstView& table, int dim,
            const ConstView& index) {
  call.check_view(name, table);
  call.check_view("index", index);
  call.check_integer("index", index);
  Lookup lookup{name,  with_an_axis(table), "index",
                index, raise_outside_axis,  call.check_axis(name, table, dim)};
  // As in PyTorch, an index without ids may have any shape.
  if (element_count(index.shape) == 0) {
    lookup.table = reshaped(table, {0}, {0});
    lookup.ids = reshaped(index, {0}, {0});
    lookup.axis = 0;
  } else {
    check_index_shape(call, lookup, table.shape);
  }
  lookup.per_element = true;
  return lookup;
}

}  // namespace

void gather(Context& context, const ConstView& input, int dim, const ConstView& index,
            const View& out) {
  Call call(context, "gather");
  const Lookup lookup = plan(call, "input", input, dim, index);
  run_lookup(call, lookup,
             lookup_output(call, out, index.shape, {"input", input}, {"index", index}));
}

void gather_backward(Context& context, int dim, const ConstView& index, const ConstView& upstream,
                     const View& grad) {
  Call call(context, "gather_backward");
  const Lookup lookup = plan(call, "grad", grad, dim, index);
  check_gradients(call, upstream, grad, {"index", index});
  call.check_shape("upstream", upstream, index.shape);
  ConstView terms = upstream;
  if (element_count(index.shape) == 0) terms.shape = terms.strides = {0};
  run_lookup_backward(call, lookup, terms, grad);
}

}  // namespace logitkit
