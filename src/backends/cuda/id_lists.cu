// The steps for lists of ids on CUDA, where a LaneGroup shares the slots of a row.
#include "core/runtime.h"
#include "rules/id_lists.h"

#include <algorithm>
#include <bit>

#include "backends/cuda/lane_group.cuh"

namespace logitkit::cuda {
namespace {

struct SlotLanes : LaneGroup {
  using Word = unsigned long long;

  static __device__ Word compare_and_swap(Word* word, Word expected, Word desired) {
    return atomicCAS(word, expected, desired);
  }
  static __device__ void store_max(Word* word, Word value) { atomicMax(word, value); }
};

struct Args {
  IdListProblem problem;
  int group_size;
};

__global__ void __launch_bounds__(kBlockThreads, 1) run_step(const __grid_constant__ Args args) {
  for_each_item(args.problem.num_items(), args.group_size,
                [&](int64_t item, const LaneGroup& group) {
                  const SlotLanes lanes{group};
                  IdLists<SlotLanes>(args.problem, item, lanes).run();
                });
}

}  // namespace

void id_lists(Runtime& runtime, const IdListProblem& problem) {
  if (problem.num_items() == 0) return;
  const auto slots = static_cast<uint64_t>(std::clamp<int64_t>(problem.num_slots(), 1, kWarp));
  const auto group_size = static_cast<int>(std::bit_ceil(slots));
  launch(runtime, run_step, blocks_for(problem.num_items() * group_size), kBlockThreads,
         Args{problem, group_size});
}

}  // namespace logitkit::cuda
