#include "core/runtime.h"
#include "problems/check_indices.h"
#include "rules/ids.h"

#include "backends/cuda/launch.cuh"
#include "rules/number.h"

namespace logitkit::cuda {
namespace {

__global__ void __launch_bounds__(kBlockThreads)
    check_ids(const __grid_constant__ CheckIndicesProblem problem) {
  for (int64_t index = grid_thread(); index < problem.layout.count; index += grid_threads()) {
    const int64_t id = load_integer(problem.ids, problem.dtype, problem.layout.offsets(index)[0]);
    if (is_bad(problem.range, id)) return problem.faults.report(index, id);
  }
}

}  // namespace

void check_indices(Runtime& runtime, const CheckIndicesProblem& problem) {
  launch(runtime, check_ids, blocks_for(problem.layout.count), kBlockThreads, problem);
}

}  // namespace logitkit::cuda
