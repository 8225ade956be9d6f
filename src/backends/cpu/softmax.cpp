// The softmax family on the CPU: picks the passes that suit the layout.
#include "rules/softmax.h"
#include "core/runtime.h"

#include "backends/cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/softmax.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/softmax_panels-inl.h"
#include "backends/cpu/softmax_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

template <class Real, class Passes>
void run_passes(Runtime& runtime, const SoftmaxProblem& problem) {
  const int64_t bytes = problem.rows.count * problem.size * dtype_size(problem.input.dtype);
  const bool writes = problem.writes_elements();
  const SoftmaxJob<Real> job{{.num_positions = problem.rows.count,
                              .num_classes = problem.size,
                              .tile_size = Passes::tile_size(problem.size),
                              .slope = 1,
                              .writes_elements = writes,
                              .stream = writes && bytes >= kSmallestStreamedOutput,
                              .keeps_powers = writes && problem.kind != SoftmaxKind::kLogSoftmax &&
                                              Passes::can_keep_powers(problem.size)},
                             problem};
  Schedule<Real, Passes>(runtime, job).run();
}

template <class Real>
void run(Runtime& runtime, const SoftmaxProblem& problem) {
  if (problem.size == 0) {
    for (int64_t row = 0; row < problem.rows.count; ++row) {
      const SoftmaxOffsets at = problem.rows.offsets(row);
      write_row_result(problem, at, softmax_factors(problem, at, RowStats<Real>::empty(), false));
    }
  } else if (suits_rows(problem.size, problem.input.stride, problem.axis_is_inner)) {
    run_passes<Real, SoftmaxRowPasses<Real>>(runtime, problem);
  } else {
    run_passes<Real, SoftmaxPanelPasses<Real>>(runtime, problem);
  }
}

}  // namespace

void softmax_tensor(Runtime& runtime, const SoftmaxProblem& problem) {
  if (problem.input.dtype == DType::kFloat64) return run<double>(runtime, problem);
  run<float>(runtime, problem);
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {

void softmax(Runtime& runtime, const SoftmaxProblem& problem) {
  LK_SIMD_KERNEL(runtime.simd_target, softmax_tensor)(runtime, problem);
}

}  // namespace logitkit::cpu
#endif
