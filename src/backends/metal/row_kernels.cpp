// The plans of argmax, the softmax family and compare.
#include <bit>

#include "backends/metal/plan.h"
#include "backends/metal/through_cpu.h"
#include "problems/argmax.h"
#include "problems/softmax.h"
#include "rules/compare.h"

namespace logitkit::metal {
namespace {

static_assert(msl::kCountNaN == static_cast<int>(Search::kCountNaN));
static_assert(msl::kLogSumExp == static_cast<int>(SoftmaxKind::kLogSumExp));
static_assert(sizeof(msl::Differences) == sizeof(Differences));

void argmax(Runtime& runtime, const ArgmaxProblem& problem) {
  Plan plan(runtime);
  const msl::SearchRows arguments{
      .spans = spans_of(problem.rows.count, problem.along.count, problem.axis_is_inner),
      .input = plan.operand(problem.input, problem.dtype, problem.along.inner_stride(0)),
      .values = plan.place(problem.values),
      .indices = plan.place(problem.indices),
      .rows = walk_of(problem.rows),
      .along = walk_of(problem.along),
      .search = static_cast<int64_t>(problem.search)};
  launch_rows<msl::Found>(plan, arguments, true, false);
}

void softmax(Runtime& runtime, const SoftmaxProblem& problem) {
  // The sampler's normalizers are float64.
  if (problem.kind == SoftmaxKind::kNormalizers) return softmax_through_cpu(runtime, problem);
  Plan plan(runtime);
  const msl::SoftmaxRows arguments{
      .spans = spans_of(problem.rows.count, problem.size, problem.axis_is_inner),
      .input = plan.operand(problem.input),
      .upstream = plan.operand(problem.upstream),
      .out = plan.operand(problem.out),
      .rows = walk_of(problem.rows),
      .kind = static_cast<int64_t>(problem.kind)};
  launch_rows<msl::PartStats>(plan, arguments, true, problem.writes_elements());
}

Differences compare(Runtime& runtime, const CompareProblem& problem) {
  const int64_t groups = parts_for(problem.layout.count);
  const Memory<Differences> on_device = runtime.workspace.reserve<Differences>(groups);
  Plan plan(runtime);
  plan.launch(msl::CompareElements{.actual = plan.operand(problem.data[0], problem.dtype[0]),
                                   .golden = plan.operand(problem.data[1], problem.dtype[1]),
                                   .walk = walk_of(problem.layout),
                                   .atol = std::bit_cast<uint64_t>(problem.tolerance.atol),
                                   .rtol = std::bit_cast<uint64_t>(problem.tolerance.rtol),
                                   .relative_floor = std::bit_cast<uint64_t>(kRelativeErrorFloor),
                                   .equal_nan = problem.tolerance.equal_nan,
                                   .parts = plan.place(on_device)},
              groups);
  Differences parts[kMostParts];
  runtime.backend->download(parts, on_device, groups * sizeof(Differences), runtime.stream);
  Differences total{};
  for (int64_t group = 0; group < groups; ++group) total = total + parts[group];
  return total;
}

}  // namespace

void use_row_kernels(Backend& backend) {
  backend.argmax = argmax;
  backend.softmax = softmax;
  backend.compare = compare;
}

}  // namespace logitkit::metal
