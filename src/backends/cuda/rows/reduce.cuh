// The row reduction under the loss, the softmax family and the entropy. It reduces each row to
// statistics, finishes the row, and may then write a result for each element.
//
// One LaneGroup scans each span (rows/spans.cuh), and spans merge in a fixed order. So a row has
// the same bits whichever of these kernels serves it:
//
//   rows of one span                      short_rows: a LaneGroup does all the steps of a row
//   rows of stride 1, scanned and written staged_rows: a cluster holds the row in shared memory
//   all others                            scan_spans, then finish_rows, then write_spans
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "backends/cuda/cluster.cuh"
#include "backends/cuda/rows/online_stats.cuh"
#include "backends/cuda/rows/spans.cuh"
#include "backends/cuda/rows/staged_span.cuh"
#include "backends/cuda/scratch.h"

namespace logitkit::cuda {

// Where a pack lies in its row.
struct PackPlace {
  int64_t origin;
  int offset;

  // The index of the pack's first element.
  __device__ int64_t first() const { return origin + offset; }
  // index - first(), if that is small. The 64-bit part is the same for a whole span.
  __device__ int distance_to(int64_t index) const { return near_distance(index - origin) - offset; }
};

// An operator is a class whose object serves one row. It derives from RowOperator, may replace the
// defaults there, and adds these members:
//
//   Args, Op(args, row)                  the call's arguments, and the constructor
//   Stats                                an OnlineStats
//   input(i), output()                   Rows; an output of size 0 is not stored
//   slope_log2(i)                        of softmax i, as in LogitMap
//   accumulate(stats, values, place)     adds a pack of each input, with the help of add_logits
//   rescale(stats, i, max, decay)        the operator's part of a merge: moves its own sums to a
//                                        larger `max`, where decay = exp(slope * (old max - max))
//   Factors, finish(stats, lanes, leads) the thread that `leads` writes the row's results; every
//                                        lane returns what `elements` needs
//   elements(factors, values, place)     replaces values[0] by the output, usually a gradient
template <class T, int kNumInputs>
struct RowOperator {
  using Element = T;
  using Real = RealOf<T>;
  using Values = Real[kNumInputs][kPack<T>];

  static constexpr int kInputs = kNumInputs;
  // For each thread and input, in scan_spans. float64 is limited by its exponentials, and not by
  // memory.
  static constexpr int kPacksInFlight = (sizeof(T) == 8 ? 2 : 4) / kInputs;
  // Blocks that a multiprocessor must hold: 2, 3 and 4 allow a thread 128, 80 and 64 registers.
  static constexpr int kResidentBlocks = 2;
  // Whether rows are so long that a LaneGroup is always a whole warp.
  static constexpr bool kWholeWarps = false;

  // What stands in for the elements past the ends of input `i`.
  static __device__ T padding(int /*i*/) { return narrow<T>(-infinity<Real>()); }
  // A skipped row is not read. Its statistics are empty, and every element of its output is filler.
  static __device__ bool is_skipped() { return false; }
  static __device__ Real filler() { return 0; }
  // Loads whatever `finish` needs besides the statistics. It runs before any of the output, which
  // may be in place, is written.
  static __device__ void prepare_finish() {}
};

template <class Op>
struct RowArgs {
  typename Op::Args op;
  Spans spans;
  bool scans;   // If not, `finish` gets empty statistics, because it has saved ones.
  bool writes;  // Whether there is an output for each element.
  // Only for the kernels that take a span at a time.
  typename Op::Stats* parts;
  typename Op::Factors* factors;
};

// ---- The steps. `inputs(i)` is a Row or a StagedRow. ----

// The packs in flight in the kernels that may write, since those need registers for the output too.
template <class Op>
inline constexpr int kHalfBatch = (Op::kPacksInFlight + 1) / 2;

// Calls `visit(values, place)` for this lane's packs of a span.
template <class Op, int kBatch, class Inputs, class Visitor>
__device__ void for_each_pack(const Inputs& inputs, const Span& span, const LaneGroup& lanes,
                              const Visitor& visit) {
  using T = typename Op::Element;
  const int step = lanes.size * kPack<T>;
  decltype(inputs(0).window(0)) windows[Op::kInputs];
#pragma unroll
  for (int i = 0; i < Op::kInputs; ++i) windows[i] = inputs(i).window(span.origin);
#pragma unroll 1
  for (int first = lanes.lane * kPack<T>; first < span.length; first += kBatch * step) {
    Pack<T> packs[Op::kInputs][kBatch];
#pragma unroll
    for (int i = 0; i < Op::kInputs; ++i) {
      load_packs(windows[i], first, step, Op::padding(i), packs[i]);
    }
#pragma unroll
    for (int k = 0; k < kBatch; ++k) {
      if (k > 0 && first + k * step >= span.length) break;
      typename Op::Values values;
#pragma unroll
      for (int i = 0; i < Op::kInputs; ++i) widen_pack(packs[i][k], values[i]);
      visit(values, PackPlace{span.origin, first + k * step});
    }
  }
}

// Every lane gets the statistics of span number `index`.
template <int kBatch, class Op, class Inputs>
__device__ typename Op::Stats scan_span(const Op& op, const Inputs& inputs, const Spans& spans,
                                        int64_t index, const LaneGroup& lanes) {
  auto stats = Op::Stats::empty();
  if (op.is_skipped()) return stats;
  const int64_t begin = index * spans.length;
  for_each_pack<Op, kBatch>(
      inputs, {begin, static_cast<int>(spans.end(begin) - begin)}, lanes,
      [&](typename Op::Values& values, PackPlace place) { op.accumulate(stats, values, place); });
  return merge_lanes(op, lanes, stats);
}

template <class Op, class Inputs>
__device__ void write_span(const Op& op, const Inputs& inputs, const Spans& spans, int64_t index,
                           const LaneGroup& lanes, const typename Op::Factors& factors) {
  using T = typename Op::Element;
  const Row<T> row = op.output();
  const Span span = aligned_span(row, spans.size, spans.length, index);
  const Window<T> out = row.window(span.origin);
  if (op.is_skipped()) {
    const Pack<T> filler = repeated_pack(narrow<T>(op.filler()));
#pragma unroll 1
    for (int first = lanes.lane * kPack<T>; first < span.length; first += lanes.size * kPack<T>) {
      store_pack(out, first, filler);
    }
    return;
  }
  for_each_pack<Op, kHalfBatch<Op>>(inputs, span, lanes,
                                    [&](typename Op::Values& values, PackPlace place) {
                                      op.elements(factors, values, place);
                                      store_pack(out, place.offset, narrow_pack<T>(values[0]));
                                    });
}

// ---- The kernels ----

template <class Op>
__device__ auto inputs_of(const Op& op) {
  return [&op](int i) { return op.input(i); };
}

// The grids cover all items, because the state of a grid-stride loop would cost registers.
template <class Op>
__device__ LaneGroup lanes_of(const RowArgs<Op>& args) {
  return LaneGroup::of(Op::kWholeWarps ? kWarp : args.spans.group_size);
}

// The second read of a row finds it in the L1 or L2 cache.
template <class Op>
__global__ void __launch_bounds__(kBlockThreads, Op::kResidentBlocks)
    short_rows(const __grid_constant__ RowArgs<Op> args) {
  const LaneGroup lanes = lanes_of(args);
  if (lanes.in_grid() >= args.spans.rows) return;
  Op op(args.op, lanes.in_grid());
  op.prepare_finish();
  const auto stats = args.scans ? scan_span<kHalfBatch<Op>>(op, inputs_of(op), args.spans, 0, lanes)
                                : Op::Stats::empty();
  const auto factors = op.finish(stats, lanes, lanes.lane == 0);
  if (!args.writes) return;
  lanes.sync();  // In place, every lane must have read before any writes.
  write_span(op, inputs_of(op), args.spans, 0, lanes, factors);
}

// A warp takes a span. A block's shared memory holds its spans, and then the statistics of all the
// spans of the row.
template <class Op>
__global__ void __launch_bounds__(kBlockThreads* Op::kResidentBlocks, 1)
    staged_rows(const __grid_constant__ RowArgs<Op> args) {
  using Stats = typename Op::Stats;
  constexpr int kWarpPacks = Op::kInputs * kStagedPacks;
  Cluster::announce_start();
  const LaneGroup warp = LaneGroup::of(kWarp);
  Op op(args.op, Cluster::index());
  const int span = Cluster::thread() / kWarp;
  const bool has_span = span < args.spans.count;
  uint4* const shared = dynamic_shared<uint4>();
  auto* const parts = reinterpret_cast<Stats*>(shared + blockDim.x / kWarp * kWarpPacks);
  StagedRow<typename Op::Element> copies[Op::kInputs] = {};
  const auto staged = [&](int i) { return copies[i]; };
#pragma unroll
  for (int i = 0; i < Op::kInputs; ++i) {
    if (!has_span || op.is_skipped()) break;
    uint4* const packs = shared + threadIdx.x / kWarp * kWarpPacks + i * kStagedPacks;
    const auto begin = static_cast<int>(span * args.spans.length);
    copies[i] = {packs, start_span_copy(packs, op.input(i), begin, Op::padding(i))};
  }
  op.prepare_finish();
  await_copies();
  const Stats own =
      has_span ? scan_span<kHalfBatch<Op>>(op, staged, args.spans, span, warp) : Stats{};

  Cluster::await_start();
  if (has_span && warp.lane < Cluster::blocks()) Cluster::in_block(parts, warp.lane)[span] = own;
  Cluster::sync();
  if (!has_span) return;
  // Each warp finishes the row for itself, which is cheaper than another barrier.
  const auto factors =
      op.finish(merge_spans(op, warp, parts, args.spans.count, 1), warp, Cluster::thread() == 0);
  write_span(op, staged, args.spans, span, warp, factors);
}

template <class Op>
__global__ void __launch_bounds__(kBlockThreads, Op::kResidentBlocks)
    scan_spans(const __grid_constant__ RowArgs<Op> args) {
  const Spans& spans = args.spans;
  const LaneGroup lanes = lanes_of(args);
  const int64_t item = lanes.in_grid();
  if (item >= spans.items()) return;
  const Op op(args.op, spans.row(item));
  const auto stats =
      scan_span<Op::kPacksInFlight>(op, inputs_of(op), spans, spans.index(item), lanes);
  if (lanes.lane == 0) args.parts[item] = stats;
}

template <class Op>
__global__ void __launch_bounds__(kBlockThreads, kFewestResidentBlocks)
    finish_rows(const __grid_constant__ RowArgs<Op> args) {
  const Spans& spans = args.spans;
  const LaneGroup warp = LaneGroup::of(kWarp);
  const int64_t row = warp.in_grid();
  if (row >= spans.rows) return;
  Op op(args.op, row);
  op.prepare_finish();
  const auto stats = args.scans ? merge_spans(op, warp, args.parts + spans.first_item(row),
                                              spans.count, spans.item_stride())
                                : Op::Stats::empty();
  const auto factors = op.finish(stats, warp, warp.lane == 0);
  if (args.writes && warp.lane == 0) args.factors[row] = factors;
}

template <class Op>
__global__ void __launch_bounds__(kBlockThreads, Op::kResidentBlocks)
    write_spans(const __grid_constant__ RowArgs<Op> args) {
  const Spans& spans = args.spans;
  const LaneGroup lanes = lanes_of(args);
  const int64_t item = lanes.in_grid();
  if (item >= spans.items()) return;
  const auto factors = args.factors[spans.row(item)];
  const Op op(args.op, spans.row(item));
  write_span(op, inputs_of(op), spans, spans.index(item), lanes, factors);
}

// ---- The host's side ----

template <class Op>
class RowReduction {
 public:
  RowArgs<Op> args;

  RowReduction(Runtime& runtime, const RowArgs<Op>& arguments, bool inputs_have_stride_1)
      : args(arguments), runtime_(runtime) {
    if (inputs_have_stride_1 && args.spans.by_row && args.spans.count > 1 && args.scans &&
        args.writes) {
      staged_ = staged_grid();
    }
  }

  // An operator that needs scratch of its own calls `take` and `launch_kernels` instead.
  void run() {
    Scratch::lay_out(runtime_.workspace, [&](Scratch& scratch) { take(scratch); });
    launch_kernels();
  }

  void take(Scratch& scratch) {
    if (args.spans.count == 1 || staged_) return;
    if (args.scans) args.parts = scratch.take<typename Op::Stats>(args.spans.items());
    if (args.writes) args.factors = scratch.take<typename Op::Factors>(args.spans.rows);
  }

  void launch_kernels() const {
    const Spans& spans = args.spans;
    const auto launch_groups = [&](void (*kernel)(RowArgs<Op>), int64_t groups, int size) {
      // CUDA refuses 2^31 blocks, so a grid that is too large is an error and is not cut short.
      launch(runtime_, kernel, blocks_for(groups * size, int64_t{1} << 31), kBlockThreads, args);
    };
    if (spans.rows == 0) return;
    if (spans.count == 1) return launch_groups(short_rows<Op>, spans.rows, spans.group_size);
    if (staged_) return launch(runtime_, staged_rows<Op>, *staged_, args);
    if (args.scans) launch_groups(scan_spans<Op>, spans.items(), spans.group_size);
    launch_groups(finish_rows<Op>, spans.rows, kWarp);
    if (args.writes) launch_groups(write_spans<Op>, spans.items(), spans.group_size);
  }

 private:
  // Returns nothing if a row does not fit in a cluster.
  std::optional<Grid> staged_grid() const {
    // Several small blocks share a multiprocessor, so that some load while others compute or store.
    constexpr int64_t kUsualWarps = 8 / Op::kInputs;
    const Spans& spans = args.spans;
    const KernelLimits limits = KernelLimits::of(runtime_, staged_rows<Op>);
    const int64_t blocks =
        std::min<int64_t>(ceil_div(spans.count, kUsualWarps), limits.cluster_blocks);
    const int64_t warps = ceil_div(spans.count, blocks);
    const size_t bytes =
        warps * Op::kInputs * kStagedPacks * kPackBytes + spans.count * sizeof(typename Op::Stats);
    if (warps > Op::kResidentBlocks * kWarpsInBlock ||
        bytes > static_cast<size_t>(limits.shared_bytes) || spans.rows * blocks > INT32_MAX) {
      return {};
    }
    return Grid{spans.rows, static_cast<int>(blocks), static_cast<int>(warps * kWarp), bytes};
  }

  Runtime& runtime_;
  std::optional<Grid> staged_;
};

}  // namespace logitkit::cuda
