#include "logitkit/masked_select.h"

#include <algorithm>

#include "core/layout.h"
#include "core/text.h"
#include "ops/call.h"
#include "ops/lookup.h"
#include "ops/mask.h"
#include "ops/output.h"

namespace logitkit {
namespace {

// Checks both tensors, and returns the mask at the shape that they broadcast to.
ConstView broadcast_mask(const Call& call, const char* name, const ConstView& masked,
                         const ConstView& mask) {
  call.check_view(name, masked);
  call.check_view("mask", mask);
  if (mask.dtype != DType::kBool && mask.dtype != DType::kUInt8) {
    call.fail<TypeError>(
        "mask", text(mask.dtype),
        text("mask is ", mask.dtype, ", but must be bool or uint8. To select by ids, call index."));
  }
  Dims shape;
  for (int back = std::max(masked.rank(), mask.rank()); back > 0; --back) {
    const int64_t size = back <= masked.rank() ? masked.shape[masked.rank() - back] : 1;
    shape.push_back(size == 1 && back <= mask.rank() ? mask.shape[mask.rank() - back] : size);
  }
  const std::optional<Dims> strides = broadcast_strides(mask, shape);
  if (!strides) {
    call.fail("mask", text(mask.shape),
              text("mask has shape ", mask.shape, ", which does not broadcast with ", name,
                   "'s shape ", masked.shape, "."));
  }
  const ConstView broadcast = reshaped(mask, shape, *strides);
  call.check_view("mask", broadcast);
  return broadcast;
}

Mask counted(Call& call, const ConstView& masked, const ConstView& broadcast) {
  return {call, "mask", broadcast, *broadcast_strides(masked, broadcast.shape)};
}

void check_one_axis(const Call& call, const char* name, const ConstView& list) {
  if (list.rank() == 1) return;
  call.fail(name, text(list.shape),
            text(name, " has shape ", list.shape, ", but must have one axis."));
}

}  // namespace

int64_t masked_select_size(Context& context, const ConstView& input, const ConstView& mask) {
  Call call(context, "masked_select_size");
  return counted(call, input, broadcast_mask(call, "input", input, mask)).total();
}

int64_t masked_select(Context& context, const ConstView& input, const ConstView& mask,
                      const View& out) {
  Call call(context, "masked_select");
  const Mask selection = counted(call, input, broadcast_mask(call, "input", input, mask));
  const int64_t total = selection.total();
  // A caller's own memory may be longer than the result.
  const Dims shape = PendingOutput::behind(out) != nullptr ? Dims{total} : out.shape;
  View list = lookup_output(call, out, shape, {"input", input}, {"mask", mask});
  check_one_axis(call, "out", list);
  if (list.shape[0] < total) {
    throw ValueError({.op = call.op(), .argument = "out", .value = list.shape[0], .bound = total},
                     text("out has length ", list.shape[0], ", but the mask selects ", total,
                          ". masked_select_size gives the length."));
  }
  list.shape[0] = total;
  selection.pack(input, list);
  return total;
}

void masked_select_backward(Context& context, const ConstView& mask, const ConstView& upstream,
                            const View& grad) {
  Call call(context, "masked_select_backward");
  const ConstView broadcast = broadcast_mask(call, "grad", grad, mask);
  check_gradients(call, upstream, grad, {"mask", mask});
  check_one_axis(call, "upstream", upstream);
  if (element_count(broadcast.shape) == element_count(grad.shape)) {
    counted(call, grad, broadcast).unpack(upstream, grad);
    return call.finish();
  }
  // An element that was broadcast may have been selected many times.
  ConstView numbered = grad;
  numbered.strides = contiguous_strides(grad.shape);
  const ConstView ids = counted(call, numbered, broadcast).offsets_for(upstream);
  run_lookup_backward(call, {"grad", grad, "mask", ids, raise_outside_axis, 0, grad.rank()},
                      upstream, grad);
}

}  // namespace logitkit
