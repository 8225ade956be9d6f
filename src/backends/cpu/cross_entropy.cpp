// Cross-entropy on the CPU: picks the passes that suit the layout, and sums the tiles.
#include "rules/cross_entropy.h"
#include "core/runtime.h"

#include <numeric>

#include "backends/cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/cross_entropy.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/cross_entropy_panels-inl.h"
#include "backends/cpu/cross_entropy_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

template <class Real, class Passes>
LossTotals run_passes(Runtime& runtime, LossJob<Real>& job) {
  Problem& problem = job.problem;
  job.tile_size = Passes::tile_size(job.num_classes);
  job.keeps_powers = problem.grad.data != nullptr && problem.stats_in == nullptr &&
                     problem.target_grad.data == nullptr && !job.rules.map.has_cap() &&
                     Passes::can_keep_powers(job.num_classes);
  job.totals = runtime.workspace.take<LossTotals>(job.num_tiles());
  const auto sum_totals = [&] {
    return std::accumulate(job.totals, job.totals + job.num_tiles(), LossTotals{});
  };
  Schedule<Real, Passes> schedule(runtime, job);
  LossTotals tallied{};
  if (problem.needs_tally()) {
    schedule.open_tiles();
    tallied = sum_totals();
  }
  if (problem.wants_grads()) job.gradient_scale = gradient_scale(problem, tallied.weight);
  if (tallied.bad_ids > 0 && problem.guards_logits()) problem.grad.data = nullptr;
  job.writes_elements = problem.wants_grads();
  schedule.run();
  return sum_totals();
}

template <class Real>
LossTotals run_positions(Runtime& runtime, const Problem& problem) {
  const auto rules = CrossEntropyRules<Real>::of(problem);
  const int64_t bytes =
      problem.positions.count * problem.num_classes * dtype_size(problem.logits.dtype);
  const bool stream =
      problem.wants_grads() && !problem.in_place() && bytes >= kSmallestStreamedOutput;
  LossJob<Real> job{{.num_positions = problem.positions.count,
                     .num_classes = problem.num_classes,
                     .slope = rules.map.slope,
                     .stream = stream},
                    problem,
                    rules};
  if (const auto& weight = problem.weight; weight.data != nullptr) {
    job.weights = load_block({weight.data, weight.dtype, 0, weight.stride}, problem.vocab_size(),
                             runtime.workspace.take<Real>(problem.vocab_size())) +
                  problem.slice.start;
  }
  return suits_rows(problem.num_classes, problem.logits.stride, problem.classes_are_inner)
             ? run_passes<Real, RowPasses<Real>>(runtime, job)
             : run_passes<Real, PanelPasses<Real>>(runtime, job);
}

}  // namespace

LossTotals cross_entropy_totals(Runtime& runtime, const Problem& problem) {
  return problem.logits.dtype == DType::kFloat64 ? run_positions<double>(runtime, problem)
                                                 : run_positions<float>(runtime, problem);
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {

void cross_entropy(Runtime& runtime, const CrossEntropyProblem& problem) {
  LossTotals totals{};
  if (problem.positions.count > 0) {
    totals = LK_SIMD_KERNEL(runtime.simd_target, cross_entropy_totals)(runtime, problem);
  }
  if (problem.reduces_loss()) {
    store_float(problem.loss.data, problem.loss.dtype, 0,
                reduced_loss(problem, totals.loss, totals.weight));
  }
}

}  // namespace logitkit::cpu
#endif
