// topk and its gradient. A ThreadGroup takes each row: it finds a threshold, gathers the elements
// above it (the picks), and sorts only those.
#include "core/runtime.h"
#include "rules/topk.h"

#include "backends/cuda/select.cuh"
#include "backends/cuda/words.cuh"

namespace logitkit::cuda {
namespace {

// More picks than this are sorted in global memory.
constexpr int64_t kSharedPicks = 512;

struct TopkArgs {
  TopkProblem problem;
  int64_t slots;  // Room for picks: a power of two, and at least k.
  Ranked* picks;  // `slots` for each group, or null.
};

// The picks and their counter are those of the first block of the group.
struct TopkMemory {
  GroupMemory group;
  Ranked picks[kSharedPicks];
  unsigned gathered;
};

// Batcher's bitonic network, on one block.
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

// Fills `picks` with at least the k largest, in any order, and returns how many there are.
template <class T, class Real = RealOf<T>>
__device__ int64_t gather_picks(const ThreadGroup& group, const Row<const T>& row, int64_t k,
                                Ranked* picks, int64_t slots, unsigned& gathered) {
  using Key = OrderKey<Real>;
  if (group.thread() == 0) gathered = 0;
  Real largest = -infinity<Real>();
  bool has_nan = false;
  for_each_element(group, row, [&](Real value, int64_t) {
    largest = std::fmax(largest, value);
    has_nan = has_nan || value != value;
  });
  const Key own_max = order_key(has_nan ? not_a_number<Real>() : largest);
  KeyRange<Real> range{order_key(-infinity<Real>()),
                       group.reduce(own_max, [](Key a, Key b) { return a > b ? a : b; })};
  range.low = floor_of_largest<Real>(group, own_max, range, k);
  // Most threads have no element above the lower bound, and need not read the row again.
  const auto for_each = [&](const auto& visit) {
    if (own_max >= range.low) for_each_element(group, row, visit);
  };

  // Usually all the elements above the bound fit. If not, a second round uses the exact k-th key.
  Threshold<Real> kth{range.low, 0, 0};
  int64_t last = INT64_MAX;
  for (;;) {
    const auto lowest = value_of_key<Real>(kth.key);
    bool is_full = false;  // The thread then stops counting, so that the counter cannot wrap.
    for_each([&](Real value, int64_t index) {
      if (value < lowest || is_full) return;
      const Key key = order_key(value);
      if (key < kth.key || (key == kth.key && index > last)) return;
      const unsigned slot = atomicAdd(&gathered, 1U);
      is_full = slot >= slots;
      if (!is_full) picks[slot] = {key, index};
    });
    group.sync();
    if (gathered <= slots) return gathered;
    kth = kth_largest<Real>(group, for_each, range, k);
    last = last_tie(group, row, kth, 1);
    if (group.thread() == 0) gathered = 0;
    group.sync();
  }
}

template <class T>
__global__ void __launch_bounds__(kMostGroupBlockThreads, 1)
    rank_rows(const __grid_constant__ TopkArgs args) {
  const TopkProblem& problem = args.problem;
  const ThreadGroup group = ThreadGroup::cluster();
  group.sync();  // The first block must have started before its shared memory is used.
  TopkMemory& memory = group.in_block(*dynamic_shared<TopkMemory>(), 0);
  Ranked* picks = args.picks != nullptr ? args.picks + Cluster::index() * args.slots : memory.picks;
  for (int64_t index = Cluster::index(); index < problem.rows.count; index += Cluster::count()) {
    const Row<const T> row{static_cast<const T*>(problem.input.data) +
                               offset_of(problem.rows, TopkProblem::kInput, index),
                           problem.input.stride, problem.size};
    const int64_t count = gather_picks(group, row, problem.k, picks, args.slots, memory.gathered);
    if (group.rank == 0) {
      for (int64_t slot = count + threadIdx.x; slot < args.slots; slot += blockDim.x) {
        picks[slot] = {};
      }
      __syncthreads();
      sort_picks(picks, args.slots);
      const auto at = problem.rows.offsets(index);
      for (int64_t place = threadIdx.x; place < problem.k; place += blockDim.x) {
        write_pick(problem, at, place, picks[place].index);
      }
    }
    group.sync();
  }
}

__global__ void __launch_bounds__(kBlockThreads)
    scatter_picks(const __grid_constant__ TopkBackwardProblem problem) {
  for (int64_t i = grid_thread(); i < problem.picks.count; i += grid_threads())
    scatter_pick(problem, i, problem.picks.offsets(i));
}

}  // namespace

void topk(Runtime& runtime, const TopkProblem& problem) {
  // Room for half as many again as k spares most rows the search for the k-th.
  const int64_t wanted = std::min(problem.size, problem.k + problem.k / 2 + 4);
  TopkArgs args{problem, static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(wanted))),
                nullptr};
  // More slots would take 64 GiB for each row, and overflow the counter.
  if (args.slots > int64_t{1} << 31) throw std::bad_alloc();
  visit_float(problem.input.dtype, [&](auto type) {
    const auto kernel = rank_rows<decltype(type)>;
    Grid grid = grid_for_rows<TopkMemory>(runtime, kernel, problem.rows.count, problem.size);
    if (args.slots > kSharedPicks) {
      grid.clusters = std::min(grid.clusters, kMostRowGroups);
      args.picks = runtime.workspace.take<Ranked>(grid.clusters * args.slots);
    }
    launch(runtime, kernel, grid, args);
  });
}

void topk_backward(Runtime& runtime, const TopkBackwardProblem& problem) {
  clear_tensor(runtime, problem.grad.data, problem.grad.dtype, problem.whole_grad);
  launch(runtime, scatter_picks, blocks_for(problem.picks.count), kBlockThreads, problem);
}

}  // namespace logitkit::cuda
