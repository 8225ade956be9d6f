#include "logitkit/index_select.h"

#include "core/layout.h"
#include "core/text.h"
#include "ops/call.h"
#include "ops/lookup.h"

namespace logitkit {
namespace {

Lookup plan(const Call& call, const char* name, const ConstView& table, int dim,
            const ConstView& index) {
  call.check_view(name, table);
  call.check_view("index", index);
  call.check_integer("index", index);
  check_not_uint8(call, "index", index);
  const int axis = call.check_axis(name, table, dim);
  if (index.rank() > 1) {
    call.fail("index", text(index.shape),
              text("index has shape ", index.shape, ", but must have at most one axis."));
  }
  if (table.rank() == 0 && element_count(index.shape) != 1) {
    call.fail("index", text(index.shape),
              text("index has shape ", index.shape, ", but must hold one id, since ", name,
                   " has shape ()."));
  }
  return {name, with_an_axis(table), "index", index, raise_outside_axis, axis};
}

// The result keeps the axis, at size 1, even for an index of shape ().
Dims result_shape(const ConstView& table, const Lookup& lookup) {
  Dims shape = table.shape;
  if (!shape.empty()) shape[lookup.axis] = element_count(lookup.ids.shape);
  return shape;
}

// Views the result as the lookup expects it: with the index's own shape in place of the axis.
template <class Void>
BasicView<Void> as_looked_up(const BasicView<Void>& result, const Lookup& lookup) {
  BasicView<Void> view = with_an_axis(result);
  if (lookup.ids.rank() == 0) {
    view.shape = without_axis(view.shape, lookup.axis);
    view.strides = without_axis(view.strides, lookup.axis);
  }
  return view;
}

}  // namespace

void index_select(Context& context, const ConstView& input, int dim, const ConstView& index,
                  const View& out) {
  Call call(context, "index_select");
  const Lookup lookup = plan(call, "input", input, dim, index);
  const View result =
      lookup_output(call, out, result_shape(input, lookup), {"input", input}, {"index", index});
  run_lookup(call, lookup, as_looked_up(result, lookup));
}

void index_select_backward(Context& context, int dim, const ConstView& index,
                           const ConstView& upstream, const View& grad) {
  Call call(context, "index_select_backward");
  const Lookup lookup = plan(call, "grad", grad, dim, index);
  check_gradients(call, upstream, grad, {"index", index});
  call.check_shape("upstream", upstream, result_shape(grad, lookup));
  run_lookup_backward(call, lookup, as_looked_up(upstream, lookup), with_an_axis(grad));
}

}  // namespace logitkit
