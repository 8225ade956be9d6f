// Merges the statistics that the shards of a vocabulary saved in cross_entropy.cu.
#include "core/runtime.h"
#include "rules/vocab_parallel.h"

#include "backends/cuda/launch.cuh"

namespace logitkit::cuda {
namespace {

__global__ void __launch_bounds__(kBlockThreads)
    merge_positions(const __grid_constant__ SliceMerge merge) {
  for (int64_t i = grid_thread(); i < merge.positions; i += grid_threads())
    merge_position(merge, i);
}

}  // namespace

void merge_slices(Runtime& runtime, const SliceMerge& merge) {
  launch(runtime, merge_positions, blocks_for(merge.positions), kBlockThreads, merge);
}

}  // namespace logitkit::cuda
