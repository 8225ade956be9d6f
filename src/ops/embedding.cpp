#include "logitkit/embedding.h"

#include "core/dtype.h"
#include "core/overlap.h"
#include "core/text.h"
#include "ops/call.h"
#include "ops/id_error.h"
#include "ops/lookup.h"

namespace logitkit {
namespace {

void raise_outside_table(const Fault& fault) {
  const int64_t rows = fault.site.bound;
  const bool negative = fault.value < 0 && !is_unsigned(fault.site.dtype);
  raise_id_error(fault,
                 text("the ", rows, rows == 1 ? " row" : " rows", " [0, ", rows, ") of weight"),
                 negative ? "Negative ids do not count from the end here: replace padding with a "
                            "real id before the lookup."
                          : "The usual causes are tokens added without resizing the table, or a "
                            "sequence longer than the position table.");
}

// The CPU copies a table's rows as bytes, so the table need not be aligned. Weights that are mapped
// from a checkpoint often are not.
ConstView as_if_aligned(ConstView table) {
  if (table.device != Device{} || table.data == nullptr || !is_known(table.dtype)) return table;
  table.offset -= static_cast<int64_t>(start_of(table, true) % dtype_size(table.dtype));
  return table;
}

Lookup plan(const Call& call, const ConstView& input, const char* name, const ConstView& table,
            const EmbeddingOptions& options) {
  call.check_view("input", input);
  call.check_integer("input", input);
  if (table.rank() != 2) {
    call.fail(name, text(table.shape),
              text(name, " has shape ", table.shape, ", but must have two axes: (rows, width)."));
  }
  Lookup lookup{name, table, "input", input, raise_outside_table};
  if (options.padding_idx) {
    const int64_t padding = *options.padding_idx;
    const int64_t rows = table.shape[0];
    if (padding < -rows || padding >= rows) {
      call.fail("padding_idx", padding,
                text("padding_idx is ", padding, ", but ", name, " has shape ", table.shape,
                     ", so it must be in [", -rows, ", ", rows, ")."));
    }
    lookup.padding = padding < 0 ? padding + rows : padding;
  }
  return lookup;
}

}  // namespace

void embedding(Context& context, const ConstView& input, const ConstView& weight, const View& out,
               const EmbeddingOptions& options) {
  Call call(context, "embedding");
  call.check_view("weight", as_if_aligned(weight));
  const Lookup lookup = plan(call, input, "weight", weight, options);
  run_lookup(
      call, lookup,
      lookup_output(call, out, lookup.result_shape(call), {"weight", weight}, {"input", input}));
}

void embedding_backward(Context& context, const ConstView& input, const ConstView& upstream,
                        const View& grad, const EmbeddingOptions& options) {
  Call call(context, "embedding_backward");
  call.check_view("grad", grad);
  const Lookup lookup = plan(call, input, "grad", grad, options);
  check_gradients(call, upstream, grad, {"input", input});
  call.check_shape("upstream", upstream, lookup.result_shape(call));
  run_lookup_backward(call, lookup, upstream, grad);
}

}  // namespace logitkit
