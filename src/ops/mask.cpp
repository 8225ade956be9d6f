#include "ops/mask.h"

#include "core/layout.h"
#include "core/text.h"
#include "cpu/masked_select.h"
#include "cuda/masked_select.h"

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
    : call_(call), name_(name) {
  const auto* bytes = static_cast<const uint8_t*>(mask.data);
  const Layout<2> layout = fold_layout<2>(mask.shape, {mask.strides, masked_strides});
  if (!call.on_cuda()) {
    counted_ = cpu::count_mask(call.runtime(), bytes, layout);
  } else if constexpr (kBuiltWithCuda) {
    counted_ = cuda::count_mask(call.runtime(), bytes, layout);
  }
}

int64_t Mask::total() const {
  if (call_.is_capturing()) {
    call_.fail(name_, {},
               text(name_,
                    " decides the length of the result, so the call must wait for the GPU "
                    "and cannot be captured in a CUDA graph. Select by ids instead."));
  }
  Runtime& runtime = call_.runtime();
  int64_t total = 0;
  runtime.driver->download(&total, counted_.before + counted_.num_tiles, sizeof total,
                           runtime.stream);
  return total;
}

void Mask::pack(const ConstView& masked, const View& list) const {
  if (list.shape[0] == 0) return;
  dispatch({counted_, MaskMove::kPack, masked.data, list.data, dtype_size(list.dtype),
            list.shape[0], list.strides[0]});
}

ConstView Mask::pack_offsets(int64_t total) const { return offsets(total, {}); }

void Mask::unpack(const ConstView& upstream, const View& masked) const {
  dispatch({counted_, MaskMove::kUnpack, upstream.data, masked.data, dtype_size(masked.dtype),
            upstream.shape[0], upstream.strides[0], length_sink(upstream)});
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
  auto* ids = runtime.workspace.take<int64_t>(count);
  if (faults.block != nullptr) runtime.driver->zero(ids, count * sizeof(int64_t), runtime.stream);
  dispatch({counted_, MaskMove::kPackOffsets, nullptr, ids, sizeof(int64_t), count, 1, faults});
  return view(ids, {count}).on(runtime.device);
}

void Mask::dispatch(const MaskProblem& problem) const {
  if (!call_.on_cuda()) {
    cpu::move_masked(call_.runtime(), problem);
  } else if constexpr (kBuiltWithCuda) {
    cuda::move_masked(call_.runtime(), problem);
  }
}

}  // namespace logitkit
