#include "ops/mask.h"

#include "core/layout.h"
#include "core/text.h"

namespace logitkit {
namespace {

void raise_wrong_length(const Fault& fault) {
  const int64_t length = fault.site.shape[0];
  throw ValueError(
      {.op = fault.site.op, .argument = "upstream", .value = length, .bound = fault.value},
      text("upstream has length ", length, ", but the mask selects ", fault.value, "."));
}

}  // namespace

Mask::Mask(Call& call, const char* name, const ConstView& mask, const Dims& masked_strides)
    : call_(call),
      name_(name),
      counted_(call.run(&Backend::count_mask,
                        {memory_of(mask).as<const uint8_t>(),
                         fold_layout<2>(mask.shape, {mask.strides, masked_strides})})) {}

int64_t Mask::total() const {
  if (call_.is_capturing()) {
    call_.fail(name_, {},
               text(name_,
                    " decides the length of the result, so the call must wait for the GPU "
                    "and cannot be captured in a CUDA graph. Select by ids instead."));
  }
  Runtime& runtime = call_.runtime();
  int64_t total = 0;
  runtime.backend->download(&total, counted_.before.plus(counted_.num_tiles), sizeof total,
                            runtime.stream);
  return total;
}

void Mask::pack(const ConstView& masked, const View& list) const {
  if (list.shape[0] == 0) return;
  call_.run(&Backend::move_masked, {counted_, MaskMove::kPack, memory_of(masked), memory_of(list),
                                    dtype_size(list.dtype), list.shape[0], list.strides[0]});
}

ConstView Mask::pack_offsets(int64_t total) const { return offsets(total, {}); }

void Mask::unpack(const ConstView& upstream, const View& masked) const {
  call_.run(&Backend::move_masked, {counted_, MaskMove::kUnpack, memory_of(upstream),
                                    memory_of(masked), dtype_size(masked.dtype), upstream.shape[0],
                                    upstream.strides[0], length_sink(upstream)});
}

ConstView Mask::offsets_for(const ConstView& upstream) const {
  return offsets(upstream.shape[0], length_sink(upstream));
}

FaultSink Mask::length_sink(const ConstView& upstream) const {
  call_.never_wait();
  return call_.fault_sink("upstream", upstream, {.raise = raise_wrong_length});
}

ConstView Mask::offsets(int64_t count, const FaultSink& faults) const {
  Runtime& runtime = call_.runtime();
  const auto ids = runtime.workspace.reserve<int64_t>(count);
  if (faults.block != nullptr) runtime.backend->zero(ids, count * sizeof(int64_t), runtime.stream);
  call_.run(&Backend::move_masked,
            {counted_, MaskMove::kPackOffsets, nullptr, ids, sizeof(int64_t), count, 1, faults});
  return view_of(ids, DType::kInt64, {count}, {1}, runtime.device);
}

}  // namespace logitkit
