#include "logitkit/index.h"

#include <algorithm>

#include "core/dtype.h"
#include "core/layout.h"
#include "core/text.h"
#include "ops/call.h"
#include "ops/id_error.h"
#include "ops/lookup.h"
#include "ops/mask.h"

namespace logitkit {
namespace {

void raise_outside_first_axis(const Fault& fault) {
  const int64_t size = fault.site.bound;
  raise_id_error(fault, text("the range [", -size, ", ", size, ") of input's axis 0"), "");
}

bool is_mask(const ConstView& key) { return key.dtype == DType::kBool; }

// If the key is a mask, its ids are not known yet. `ids` then has the right rank and no elements.
Lookup plan(const Call& call, const char* name, const ConstView& table, const ConstView& key) {
  call.check_view(name, table);
  call.check_view("key", key);
  if (!is_mask(key) && !is_integer(key.dtype)) {
    call.fail<TypeError>(
        "key", text(key.dtype),
        text("key is ", key.dtype, ", but must have an integer type, or be a bool mask."));
  }
  check_not_uint8(call, "key", key);
  Lookup lookup{name, table, "key", key, raise_outside_first_axis};
  if (!is_mask(key)) {
    if (table.rank() == 0) {
      call.fail(name, text(table.shape), text(name, " has shape (), so no axis to index."));
    }
    lookup.wraps = true;
    return lookup;
  }
  if (key.rank() > table.rank() ||
      !std::equal(key.shape.begin(), key.shape.end(), table.shape.begin())) {
    call.fail("key", text(key.shape),
              text("key is a mask of shape ", key.shape, ", but must match the leading axes of ",
                   name, ", which has shape ", table.shape, "."));
  }
  if (key.rank() == 0 && table.rank() == kMaxRank) {
    call.fail("key", text(key.shape),
              text("key is a mask of shape (), which adds an axis to the ", kMaxRank, " of ", name,
                   "; at most ", kMaxRank, " are supported."));
  }
  lookup.ids = {nullptr, DType::kInt64, {0}, {1}, key.device};
  lookup.num_axes = key.rank();
  lookup.ascends = true;
  return lookup;
}

// A mask that covers every axis selects single elements. Any other is converted to the ids of the
// slices that it selects.
bool selects_elements(const Lookup& lookup) { return lookup.num_axes == lookup.table.rank(); }

Mask counted(Call& call, const Lookup& lookup, const ConstView& key) {
  return {call, "key", key,
          selects_elements(lookup) ? lookup.table.strides : contiguous_strides(key.shape)};
}

Dims masked_shape(const Call& call, const Lookup& lookup, int64_t total) {
  Dims shape = lookup.result_shape(call);
  shape[0] = total;
  return shape;
}

}  // namespace

Dims index_shape(Context& context, const ConstView& input, const ConstView& key) {
  Call call(context, "index_shape");
  const Lookup lookup = plan(call, "input", input, key);
  return is_mask(key) ? masked_shape(call, lookup, counted(call, lookup, key).total())
                      : lookup.result_shape(call);
}

void index(Context& context, const ConstView& input, const ConstView& key, const View& out) {
  Call call(context, "index");
  Lookup lookup = plan(call, "input", input, key);
  const auto output = [&](const Dims& shape) {
    return lookup_output(call, out, shape, {"input", input}, {"key", key});
  };
  if (!is_mask(key)) return run_lookup(call, lookup, output(lookup.result_shape(call)));
  const Mask mask = counted(call, lookup, key);
  const int64_t total = mask.total();
  const View result = output(masked_shape(call, lookup, total));
  if (selects_elements(lookup)) return mask.pack(input, result);
  lookup.ids = mask.pack_offsets(total);
  call.never_wait();  // These ids cannot be bad.
  run_lookup(call, lookup, result);
}

void index_backward(Context& context, const ConstView& key, const ConstView& upstream,
                    const View& grad) {
  Call call(context, "index_backward");
  Lookup lookup = plan(call, "grad", grad, key);
  check_gradients(call, upstream, grad, {"key", key});
  if (!is_mask(key)) {
    call.check_shape("upstream", upstream, lookup.result_shape(call));
    return run_lookup_backward(call, lookup, upstream, grad);
  }
  call.check_shape("upstream", upstream,
                   masked_shape(call, lookup, with_an_axis(upstream).shape[0]));
  const Mask mask = counted(call, lookup, key);
  if (selects_elements(lookup)) {
    mask.unpack(upstream, grad);
    return call.finish();
  }
  lookup.ids = mask.offsets_for(upstream);
  run_lookup_backward(call, lookup, upstream, grad);
}

}  // namespace logitkit
