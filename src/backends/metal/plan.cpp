#include "backends/metal/plan.h"

#include <bit>
#include <stdexcept>

namespace logitkit::metal {

static_assert(msl::kFloat16 == static_cast<int>(DType::kFloat16) &&
              msl::kFloat64 == static_cast<int>(DType::kFloat64));

Plan::Plan(Runtime& runtime) : runtime_(runtime) {
  std::fill_n(buffers_, msl::kBufferSlots, MetalBackend::of(runtime).spare_buffer());
}

msl::Number Plan::number(const NumberSource& source) {
  return {operand(source.data, source.dtype), std::bit_cast<uint64_t>(source.value)};
}

msl::Faults Plan::faults(const FaultSink& sink) {
  if (sink.block == runtime_.backend->fault_blocks().plus(kDiscardedFaults)) return {kAbsent};
  return {place(sink.block), static_cast<int64_t>(sink.serial), sink.site};
}

int64_t Plan::slot_of(const void* buffer, bool is_written) {
  const int64_t slot = std::find(buffers_, buffers_ + used_, buffer) - buffers_;
  if (slot == msl::kBufferSlots) throw std::logic_error("a Metal kernel has too many buffers");
  if (slot == used_) buffers_[used_++] = const_cast<void*>(buffer);
  written_ |= (is_written ? 1U : 0U) << slot;
  return slot;
}

void Plan::dispatch(const char* kernel, const void* arguments, size_t bytes, int64_t groups) const {
  MetalBackend::of(runtime_).launcher().launch({kernel, buffers_, msl::kBufferSlots, written_,
                                                arguments, bytes, static_cast<int32_t>(groups),
                                                msl::kGroupThreads});
}

// One thread takes a span of a short or strided row, and otherwise a SIMD group does. A thread then
// adds at most 32 packs in float32, which is few enough for the documented accuracy.
msl::Spans spans_of(int64_t rows, int64_t size, bool axis_is_inner) {
  const bool is_shared = axis_is_inner && size >= 2 * msl::kSimdLanes;
  const int64_t length = is_shared ? 16 * msl::kPack * msl::kSimdLanes : 32 * msl::kPack;
  return {.rows = rows,
          .size = size,
          .length = length,
          .count = std::max<int64_t>(ceil_div(size, length), 1),
          .lanes = is_shared ? msl::kSimdLanes : 1,
          .rows_are_inner = axis_is_inner ? 0 : 1,
          .parts = kAbsent,
          .factors = kAbsent};
}

void report_bad_id(Runtime& runtime, Memory<const void> ids, DType dtype, msl::FindBadId search,
                   const FaultSink& sink) {
  Plan plan(runtime);
  search.faults = plan.faults(sink);
  if (search.faults.block.slot < 0 || search.walk.count == 0) return;
  search.ids = plan.operand(ids, dtype);
  launch_reduction<uint64_t>(plan, search, search.walk.count);
}

void copy_elements(Runtime& runtime, Memory<void> to, Memory<const void> from, msl::Walk walk,
                   int64_t bytes) {
  for (auto& strides : walk.strides) {
    for (int64_t& stride : strides) stride *= bytes;
  }
  // Dense zeros, such as the gradient of a whole embedding table, are written in the widest words.
  constexpr int64_t kWidest = 16;
  if (from == nullptr && walk.rank == 1 && walk.strides[0][0] == bytes &&
      (to.offset | walk.count * bytes) % kWidest == 0) {
    walk.shape[0] = walk.count = walk.count * bytes / kWidest;
    walk.strides[0][0] = bytes = kWidest;
  }
  Plan plan(runtime);
  plan.launch(msl::CopyWords{plan.place(to), plan.place(from), walk, bytes},
              groups_for(walk.count));
}

}  // namespace logitkit::metal
