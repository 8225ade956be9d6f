// The fused head's steps around its matmuls. A token costs the matmuls millions of operations, so
// one block is enough to choose the tokens and to add up their results.
#include "core/runtime.h"
#include "rules/linear_cross_entropy.h"

#include "backends/cuda/block_reduce.cuh"
#include "backends/cuda/pack.cuh"
#include "backends/cuda/scan.cuh"

namespace logitkit::cuda {
namespace {

// The elements of a row that one warp copies: enough to hide the cost of finding the row.
constexpr int64_t kCopySpan = 2048;

__global__ void __launch_bounds__(kBlockThreads)
    list_tokens(const __grid_constant__ TokenChoice choice) {
  __shared__ int of_warp[kWarpsInBlock];
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  const int64_t count = choice.problem.positions.count;
  TokenTotals own{};
  int64_t listed = 0;
  for (int64_t first = 0; first < count; first += kBlockThreads) {
    const int64_t position = first + threadIdx.x;
    const ChosenToken token = position < count ? read_token(choice, position) : ChosenToken{};
    own = own + token.totals;
    const unsigned chosen = __ballot_sync(kWholeWarp, token.totals.chosen != 0);
    if (warp_lane() == 0) of_warp[warp] = __popc(chosen);
    __syncthreads();
    int64_t place = listed + votes_before(chosen);
    for (int other = 0; other < kWarpsInBlock; ++other) {
      place += other < warp ? of_warp[other] : 0;
      listed += of_warp[other];
    }
    if (token.totals.chosen != 0) {
      choice.positions[place] = position;
      choice.ids[place] = token.id;
    }
    __syncthreads();
  }
  const TokenTotals totals = block_sum(own);
  if (threadIdx.x == 0) *choice.totals = totals;
}

// T is the type that is written.
template <class T>
__global__ void __launch_bounds__(kBlockThreads, kFewestResidentBlocks)
    copy_spans(const __grid_constant__ RowCopy copy) {
  using Real = RealOf<T>;
  const int64_t spans = ceil_div(copy.columns, kCopySpan);
  const int group_size = copy.columns == 1 ? 1 : kWarp;
  for_each_item(copy.rows * spans, group_size, [&](int64_t item, const LaneGroup& lanes) {
    const int64_t row = item / spans;
    const bool reads = reads_row(copy, row);
    const int64_t from = reads ? row_offset(copy.from, row) : 0;
    const auto to = Row<T>::of(AxisTensor<void>{copy.to.data, copy.to.dtype, copy.to.column_stride},
                               row_offset(copy.to, row), copy.columns);
    const Span span = aligned_span(to, to.size, kCopySpan, item % spans);
    const Window<T> out = to.window(span.origin);
    for (int first = lanes.lane * kPack<T>; first < span.length; first += lanes.size * kPack<T>) {
      Real values[kPack<T>];
#pragma unroll
      for (Real& value : values) value = copy.filler;
      if (reads) {
        load_numbers<T>({copy.from.data, copy.from.dtype, copy.from.column_stride}, from,
                        copy.columns, span.origin + first, values);
      }
      if (copy.accumulate) {
        Pack<T> pack[1];
        Real before[kPack<T>];
        load_packs(Window<const T>{out.data, out.stride, out.begin, out.end}, first, kPack<T>, T{},
                   pack);
        widen_pack(pack[0], before);
#pragma unroll
        for (int j = 0; j < kPack<T>; ++j) values[j] += before[j];
      }
      store_pack(out, first, narrow_pack<T>(values));
    }
  });
}

__global__ void __launch_bounds__(kBlockThreads) sum_results(const __grid_constant__ TokenSum sum) {
  TokenTotals own{};
  for (int64_t token = threadIdx.x; token < sum.count; token += kBlockThreads) {
    own = own + read_results(sum, token);
  }
  const TokenTotals totals = block_sum(own);
  if (threadIdx.x == 0) write_totals(sum, totals);
}

}  // namespace

void choose_tokens(Runtime& runtime, const TokenChoice& choice) {
  launch(runtime, list_tokens, 1, kBlockThreads, choice);
}

void copy_rows(Runtime& runtime, const RowCopy& copy) {
  const int64_t threads =
      copy.rows * (copy.columns == 1 ? 1 : ceil_div(copy.columns, kCopySpan) * kWarp);
  visit_float(copy.to.dtype, [&](auto type) {
    launch(runtime, copy_spans<decltype(type)>, blocks_for(threads), kBlockThreads, copy);
  });
}

void sum_tokens(Runtime& runtime, const TokenSum& sum) {
  launch(runtime, sum_results, 1, kBlockThreads, sum);
}

}  // namespace logitkit::cuda
