// The fused head's steps around its products, on a GPU. A token costs the products millions of
// operations, so one block is enough to choose the tokens and to add them up.
#include "core/runtime.h"
#include "rules/linear_cross_entropy.h"

#include <algorithm>

#include "backends/cuda/pack.cuh"
#include "backends/cuda/team.cuh"

namespace logitkit::cuda {
namespace {

// Of a row, for one warp to copy: enough to hide the search for the row.
constexpr int64_t kCopySpan = 2048;

__global__ void __launch_bounds__(kBlockThreads)
    list_tokens(const __grid_constant__ TokenChoice choice) {
  constexpr int kWarps = kBlockThreads / kWarp;
  __shared__ int of_warp[kWarps];
  const int lane = static_cast<int>(threadIdx.x) % kWarp;
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  const int64_t count = choice.problem.positions.count;
  TokenTotals own{};
  int64_t listed = 0;
  for (int64_t first = 0; first < count; first += kBlockThreads) {
    const int64_t position = first + threadIdx.x;
    const ChosenToken token = position < count ? read_token(choice, position) : ChosenToken{};
    own = own + token.totals;
    const unsigned chosen = __ballot_sync(~0U, token.totals.chosen != 0);
    if (lane == 0) of_warp[warp] = __popc(chosen);
    __syncthreads();
    int64_t place = listed + __popc(chosen & ((1U << lane) - 1));
    for (int other = 0; other < kWarps; ++other) {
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
__global__ void __launch_bounds__(kBlockThreads, 2)
    copy_spans(const __grid_constant__ RowCopy copy) {
  using Real = RealOf<T>;
  const int64_t spans = ceil_div(copy.columns, kCopySpan);
  const int team_size = copy.columns == 1 ? 1 : kWarp;
  for_each_item(copy.rows * spans, team_size, [&](int64_t item, const Team& team) {
    const int64_t row = item / spans;
    const int64_t span = item % spans;
    const bool reads = reads_row(copy, row);
    const int64_t from = reads ? row_offset(copy.from, row) : 0;
    const Row<T> to{static_cast<T*>(copy.to.data) + row_offset(copy.to, row), copy.to.column_stride,
                    copy.columns};
    // Spans are moved down to where the output's packs are aligned.
    const int64_t begin = span * kCopySpan + first_aligned_index(to);
    const int64_t end = span + 1 < spans ? begin + kCopySpan : copy.columns;
    for (int64_t first = begin + team.lane * kPack<T>; first < end; first += team.size * kPack<T>) {
      Real values[kPack<T>];
#pragma unroll
      for (Real& value : values) value = copy.filler;
      if (reads) {
        load_numbers<T>(copy.from.data, copy.from.dtype, from, copy.from.column_stride,
                        copy.columns, first, values);
      }
      Pack<T> pack[1] = {};
      if (copy.accumulate) {
        load_packs(Row<const T>{to.data, to.stride, to.size}, first, kPack<T>, T{}, pack);
      }
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) {
        pack[0].of[j] = narrow<T>(copy.accumulate ? widen(pack[0].of[j]) + values[j] : values[j]);
      }
      store_pack(to, first, pack[0]);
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
