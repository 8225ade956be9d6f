// topk on a GPU, a row to a block: it finds the k-th largest, gathers the k, and sorts only those.
#include "cuda/topk.h"

#include "cuda/select.cuh"

namespace logitkit::cuda {
namespace {

constexpr int kTopkThreads = 512;
// More picks than this are sorted in global memory.
constexpr int64_t kSharedPicks = 512;

struct TopkArgs {
  TopkProblem problem;
  int64_t slots;  // The power of two from k up.
  Ranked* picks;  // `slots` for each block, or null.
};

// Batcher's bitonic network.
__device__ void sort_picks(Ranked* picks, int64_t slots) {
  for (int64_t run = 2; run <= slots; run *= 2) {
    for (int64_t distance = run / 2; distance > 0; distance /= 2) {
      for (int64_t pair = threadIdx.x; pair < slots / 2; pair += blockDim.x) {
        const int64_t i = 2 * pair - (pair & (distance - 1));
        const Ranked a = picks[i];
        const Ranked b = picks[i + distance];
        if (b.is_ahead_of(a) == ((i & run) == 0)) {
          picks[i] = b;
          picks[i + distance] = a;
        }
      }
      __syncthreads();
    }
  }
}

// Fills `picks` with the k largest, in any order, and the other slots with less.
template <class T, class Real = RealOf<T>>
__device__ void gather_picks(const Row<const T>& row, int64_t k, Ranked* picks, int64_t slots) {
  using Key = OrderKey<Real>;
  __shared__ unsigned long long gathered;
  if (threadIdx.x == 0) gathered = 0;
  Key own_max = 0;
  for_each_element(row, [&](Real value, int64_t) {
    const Key key = order_key(value);
    own_max = key > own_max ? key : own_max;
  });
  const Key high = block_reduce(own_max, [](Key a, Key b) { return a > b ? a : b; });
  const Key floor = floor_of_largest<Real>(own_max, 1, high, k);
  // Most threads have nothing above the floor, and read no more.
  const auto for_each = [&](const auto& visit) {
    if (own_max >= floor) for_each_element(row, visit);
  };

  // Usually so few are above it that they can all be sorted.
  Threshold<Real> kth{floor, 0, 0};
  int64_t last = INT64_MAX;
  for (;;) {
    for_each([&](Real value, int64_t index) {
      const Key key = order_key(value);
      if (key < kth.key || (key == kth.key && index > last)) return;
      const auto slot = static_cast<int64_t>(atomicAdd(&gathered, 1));
      if (slot < slots) picks[slot] = {key, index};
    });
    __syncthreads();
    if (static_cast<int64_t>(gathered) <= slots) break;
    kth = kth_largest<Real>(for_each, floor, high, k);
    last = last_tie(row, kth, 1);
    if (threadIdx.x == 0) gathered = 0;
    __syncthreads();
  }
  for (auto slot = static_cast<int64_t>(gathered) + threadIdx.x; slot < slots; slot += blockDim.x) {
    picks[slot] = {};
  }
  __syncthreads();
}

template <class T>
__global__ void __launch_bounds__(kTopkThreads, 1) rank_rows(const __grid_constant__ TopkArgs args) {
  __shared__ Ranked shared_picks[kSharedPicks];
  const TopkProblem& problem = args.problem;
  Ranked* picks = args.picks != nullptr ? args.picks + blockIdx.x * args.slots : shared_picks;
  for (int64_t index = blockIdx.x; index < problem.rows.count; index += gridDim.x) {
    const auto at = problem.rows.offsets(index);
    const Row<const T> row{static_cast<const T*>(problem.input.data) + at[TopkProblem::kInput],
                           problem.input.stride, problem.size};
    gather_picks(row, problem.k, picks, args.slots);
    sort_picks(picks, args.slots);
    for (int64_t place = threadIdx.x; place < problem.k; place += blockDim.x) {
      problem.write(at, place, picks[place].index);
    }
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kBlockThreads)
    clear_grad(const __grid_constant__ TopkBackwardProblem problem) {
  for (int64_t i = grid_thread(); i < problem.whole_grad.count; i += grid_threads()) {
    store_float(problem.grad.data, problem.grad.dtype, offset_of(problem.whole_grad, 0, i), 0.0F);
  }
}

__global__ void __launch_bounds__(kBlockThreads)
    scatter_picks(const __grid_constant__ TopkBackwardProblem problem) {
  for (int64_t i = grid_thread(); i < problem.picks.count; i += grid_threads()) problem.scatter(i);
}

}  // namespace

void topk(Runtime& runtime, const TopkProblem& problem) {
  // Room for a quarter more than k spares most rows the search for the k-th.
  const int64_t wanted = std::min(problem.size, problem.k + problem.k / 4 + 4);
  TopkArgs args{problem, static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(wanted))), nullptr};
  int64_t blocks = std::min(problem.rows.count, int64_t{1} << 24);
  if (args.slots > kSharedPicks) {
    blocks = std::min(blocks, kMostRowBlocks);
    args.picks = runtime.workspace.take<Ranked>(blocks * args.slots);
  }
  visit_float(problem.input.dtype, [&](auto type) {
    launch(runtime, rank_rows<decltype(type)>, blocks, row_threads(problem.size, kTopkThreads), args);
  });
}

void topk_backward(Runtime& runtime, const TopkBackwardProblem& problem) {
  const Layout<1>& whole = problem.whole_grad;
  if (whole.count > 0 && whole.rank == 1 && whole.inner_stride(0) == 1) {
    runtime.driver->zero(problem.grad.data, whole.count * dtype_size(problem.grad.dtype),
                         runtime.stream);
  } else {
    launch(runtime, clear_grad, blocks_for(whole.count), kBlockThreads, problem);
  }
  launch(runtime, scatter_picks, blocks_for(problem.picks.count), kBlockThreads, problem);
}

}  // namespace logitkit::cuda
