// Turns the parts of a problem into those of a kernel's arguments, and launches the kernel.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "backends/metal/kernels/arguments.h"
#include "backends/metal/metal_backend.h"
#include "problems/operands.h"

namespace logitkit::metal {

inline constexpr msl::Place kAbsent{-1, 0};
// A reduction in two dispatches has at most this many parts, one for each thread of the second.
inline constexpr int64_t kMostParts = msl::kGroupThreads;

#define LK_KERNEL_NAME(name, Arguments) \
  constexpr const char* kernel_name(const msl::Arguments& /*arguments*/) { return "lk_" #name; }
LK_METAL_KERNELS(LK_KERNEL_NAME)
#undef LK_KERNEL_NAME

// The threadgroups that hold `threads`. Every kernel loops over whatever its grid does not cover.
inline int64_t groups_for(int64_t threads, int64_t most = 1 << 16) {
  return std::min(ceil_div(threads, msl::kGroupThreads), most);
}

// The groups of a reduction's first dispatch, in which each thread takes several elements.
inline int64_t parts_for(int64_t elements) {
  return std::max<int64_t>(groups_for(elements / 16, kMostParts), 1);
}

template <int N>
msl::Walk walk_of(const Layout<N>& layout) {
  static_assert(N <= msl::kMostOperands && kMaxRank == msl::kMostAxes);
  msl::Walk walk{layout.rank, layout.count};
  for (int axis = 0; axis < layout.rank; ++axis) {
    walk.shape[axis] = layout.shape[axis];
    std::copy_n(layout.strides[axis], N, walk.strides[axis]);
  }
  return walk;
}

// The buffers of some dispatches. Memory whose type is not const counts as written.
class Plan {
 public:
  explicit Plan(Runtime& runtime);

  template <class T>
  msl::Place place(Memory<T> memory) {
    if (memory == nullptr) return kAbsent;
    return {slot_of(memory.buffer, !std::is_const_v<T>), memory.offset};
  }

  template <class T>
  msl::Operand operand(const AxisTensor<T>& tensor) {
    return {place(tensor.data), static_cast<int64_t>(tensor.dtype), tensor.stride};
  }

  template <class T>
  msl::Operand operand(Memory<T> data, DType dtype, int64_t stride = 0) {
    return operand(AxisTensor<T>{data, dtype, stride});
  }

  template <class T>
  msl::Place scratch(int64_t count) {
    return place(runtime_.workspace.reserve<T>(count));
  }

  msl::Number number(const NumberSource& source);
  // Its block is absent if nobody will read the report.
  msl::Faults faults(const FaultSink& sink);

  // Does nothing for 0 groups.
  template <class Arguments>
  void launch(const Arguments& arguments, int64_t groups) const {
    static_assert(sizeof arguments % 8 == 0 && sizeof arguments <= 4096);
    if (groups > 0) dispatch(kernel_name(arguments), &arguments, sizeof arguments, groups);
  }

 private:
  int64_t slot_of(const void* buffer, bool is_written);
  void dispatch(const char* kernel, const void* arguments, size_t bytes, int64_t groups) const;

  Runtime& runtime_;
  void* buffers_[msl::kBufferSlots];
  int used_ = 0;
  uint32_t written_ = 0;
};

// Launches a reduction over `elements`: in one group if they are few, and otherwise in several,
// whose Parts a second dispatch combines.
template <class Part, class Arguments>
void launch_reduction(Plan& plan, Arguments arguments, int64_t elements) {
  if (const int64_t parts = parts_for(elements); parts > 1) {
    arguments.parts = plan.scratch<Part>(parts);
    plan.launch(arguments, parts);
    arguments.part_count = parts;
  }
  plan.launch(arguments, 1);
}

// How rows of `size` elements are cut into spans. It does not depend on the number of rows, so a
// row has the same result in any batch.
msl::Spans spans_of(int64_t rows, int64_t size, bool axis_is_inner);

// Launches a row reduction, whose spans each give a Part. Without `scans` the kernel has its
// statistics from elsewhere, and with `writes` it has an output for each element.
template <class Part, class Arguments>
void launch_rows(Plan& plan, Arguments arguments, bool scans, bool writes) {
  const msl::Spans whole = arguments.spans;
  msl::Spans& spans = arguments.spans;
  const auto launch = [&](int64_t stages, int64_t spans_of_a_row, int64_t lanes) {
    spans.stages = stages;
    spans.lanes = lanes;
    plan.launch(arguments, groups_for(whole.rows * spans_of_a_row * lanes));
  };
  if (whole.count == 1)
    return launch(msl::kScan | msl::kFinish | (writes ? msl::kWrite : 0), 1, whole.lanes);
  if (scans) spans.parts = plan.scratch<Part>(whole.rows * whole.count);
  if (writes) spans.factors = plan.scratch<msl::RowFactors>(whole.rows);
  if (scans) launch(msl::kScan, whole.count, whole.lanes);
  // A thread merges a few spans sooner by itself than it exchanges results with its SIMD group.
  launch(msl::kFinish, 1, scans && whole.count > 4 ? msl::kSimdLanes : 1);
  if (writes) launch(msl::kWrite, whole.count, whole.lanes);
}

// Reports the first bad id to `sink`. `search` has its walk, range, wrap and detail set.
void report_bad_id(Runtime& runtime, Memory<const void> ids, DType dtype, msl::FindBadId search,
                   const FaultSink& sink);

// The same for ids whose positions are their indices in `layout`.
template <int N>
void report_bad_id(Runtime& runtime, Memory<const void> ids, DType dtype, const Layout<N>& layout,
                   int operand, const IdRange& range, const FaultSink& sink) {
  msl::Walk walk = walk_of(layout);
  int64_t step = 1;
  for (int axis = layout.rank - 1; axis >= 0; step *= layout.shape[axis--]) {
    walk.strides[axis][0] = layout.strides[axis][operand];
    walk.strides[axis][1] = step;
  }
  report_bad_id(runtime, ids, dtype,
                {.walk = walk, .range = {range.bound, range.ignore_index, range.ignores}}, sink);
}

// Copies elements of `bytes` each, or writes zeros if `from` is null. The layout's operands are
// `to` and `from`.
void copy_elements(Runtime& runtime, Memory<void> to, Memory<const void> from, msl::Walk walk,
                   int64_t bytes);

}  // namespace logitkit::metal
