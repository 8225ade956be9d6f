// argmax, argmin and count_nan. A LaneGroup searches each span, and a warp merges the spans of a
// row.
#include "core/runtime.h"
#include "rules/argmax.h"

#include "backends/cuda/rows/spans.cuh"
#include "backends/cuda/select.cuh"

namespace logitkit::cuda {
namespace {

// The most spans that one warp merges. A longer row gets longer spans, which changes no result.
constexpr int64_t kMostSpans = 8192;

struct SearchArgs {
  ArgmaxProblem problem;
  Spans spans;
  Ranked* parts;  // Null if a row is one span.
};

__device__ Ranked merge_lanes(const ArgmaxProblem& problem, const LaneGroup& lanes,
                              const Ranked& own) {
  return lanes.reduce(
      own, [&](const Ranked& a, const Ranked& b) { return merge_found(problem.search, a, b); });
}

// Searches this lane's share of the elements [begin, end).
template <class T, class Real = RealOf<T>>
__device__ Ranked search_run(Search search, const Row<const T>& row, int64_t begin, int64_t end,
                             const LaneGroup& lanes) {
  if (search == Search::kCountNaN) {
    int64_t count = 0;
    for_each_element(row, begin, end, lanes.lane, lanes.size,
                     [&](Real value, int64_t) { count += value != value ? 1 : 0; });
    return {0, count};
  }
  const Real sign = search == Search::kLargest ? 1 : -1;
  Real best = -infinity<Real>();
  int64_t best_index = begin + lanes.lane * kPack<T>;
  if (best_index >= end) return {};
  for_each_element(row, begin, end, lanes.lane, lanes.size, [&](Real value, int64_t index) {
    if (sign * value <= best || best != best) return;
    best = sign * value;
    best_index = index;
  });
  return {order_key(best), best_index};
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads, kFewestResidentBlocks)
    search_spans(const __grid_constant__ SearchArgs args) {
  const ArgmaxProblem& problem = args.problem;
  const Spans& spans = args.spans;
  for_each_item(spans.items(), spans.group_size, [&](int64_t item, const LaneGroup& lanes) {
    const auto at = problem.rows.offsets(spans.row(item));
    const T* data = static_cast<const T*>(problem.input) + at[ArgmaxProblem::kInput];
    const int64_t begin = spans.begin(item);
    Ranked own{};
    if (problem.along.rank == 1) {
      own =
          search_run(problem.search, Row<const T>{data, problem.along.inner_stride(0), spans.size},
                     begin, spans.end(begin), lanes);
    } else {
      for (int64_t i = begin + lanes.lane; i < spans.end(begin); i += lanes.size) {
        own = merge_found(problem.search, own,
                          found_at(problem.search, widen(data[offset_of(problem.along, 0, i)]), i));
      }
    }
    const Ranked found = merge_lanes(problem, lanes, own);
    if (lanes.lane != 0) return;
    if (args.parts == nullptr) return write_found(problem, at, found.index);
    args.parts[item] = found;
  });
}

__global__ void __launch_bounds__(kBlockThreads, 1)
    merge_spans(const __grid_constant__ SearchArgs args) {
  const ArgmaxProblem& problem = args.problem;
  const Spans& spans = args.spans;
  for_each_item(spans.rows, kWarp, [&](int64_t row, const LaneGroup& warp) {
    const Ranked* parts = args.parts + spans.first_item(row);
    Ranked own{};
    for (int64_t i = warp.lane; i < spans.count; i += kWarp) {
      own = merge_found(problem.search, own, parts[i * spans.item_stride()]);
    }
    const Ranked found = merge_lanes(problem, warp, own);
    if (warp.lane == 0) write_found(problem, problem.rows.offsets(row), found.index);
  });
}

}  // namespace

void argmax(Runtime& runtime, const ArgmaxProblem& problem) {
  visit_float(problem.dtype, [&](auto type) {
    using T = decltype(type);
    Spans spans = Spans::of<T>(problem.rows.count, problem.along.count, problem.axis_is_inner);
    if (spans.count > kMostSpans) {
      spans.length *= ceil_div(spans.count, kMostSpans);
      spans.count = ceil_div(spans.size, spans.length);
    }
    const SearchArgs args{
        problem, spans, spans.count > 1 ? runtime.workspace.take<Ranked>(spans.items()) : nullptr};
    launch(runtime, search_spans<T>, blocks_for(spans.items() * spans.group_size), kBlockThreads,
           args);
    if (spans.count == 1) return;
    launch(runtime, merge_spans, blocks_for(spans.rows * kWarp), kBlockThreads, args);
  });
}

}  // namespace logitkit::cuda
