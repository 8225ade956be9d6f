// The softmax family on the CPU. Rows are cut into spans whose statistics merge in order, and the
// cuts depend on the shape alone, so the number of threads never shows in a result.
#include "cpu/softmax.h"

#include <algorithm>

#include "cpu/dispatch.h"
#include "cpu/flush_to_zero.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/softmax.cpp"
#include <hwy/foreach_target.h>

#include "cpu/softmax_passes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

// With fewer rows than this for each thread, threads share rows to stay evenly loaded.
constexpr int64_t kRowsPerThread = 4;
// What a row costs beside its elements, counted in elements.
constexpr int64_t kRowCost = 12;

// Calls `function(item, passes)` for each item, with the calling worker's Passes.
template <class Passes, class Function>
void share(Runtime& runtime, int64_t count, int64_t cost, const Function& function) {
  const Workspace::Scope scope(runtime.workspace);
  auto* passes = runtime.workspace.take<Passes>(runtime.executor.workers(count, cost));
  runtime.executor.for_each(count, cost, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
    const FlushToZero flush;
    for (int64_t item = begin; item < end; ++item) function(item, passes[worker]);
    hwy::FlushStream();
  });
}

template <class Real>
void along_rows(Runtime& runtime, const SoftmaxProblem& problem, bool stream) {
  using Passes = SoftmaxRowPasses<Real>;
  const int64_t rows = problem.rows.count;
  const Pieces spans(problem.size, Passes::kSpan);
  const int64_t count = spans.count();
  // `stats_of(span)` is called in order.
  const auto finish = [&](const SoftmaxOffsets& at, const auto& stats_of) HWY_ATTR {
    RowStats<double> stats = stats_of(0).template as<double>();
    for (int64_t span = 1; span < count; ++span) {
      stats = merge_spans(problem, stats, stats_of(span).template as<double>());
    }
    return finish_row(problem, at, stats.as<Real>());
  };

  if (count == 1 || rows >= kRowsPerThread * runtime.executor.num_threads()) {
    share<Passes>(runtime, rows, problem.size + kRowCost, [&](int64_t row, Passes& passes) HWY_ATTR {
      const SoftmaxOffsets at = problem.rows.offsets(row);
      const auto factors = finish(at, [&](int64_t span) HWY_ATTR {
        return passes.gather(problem, at, spans.begin(span), spans.length(span));
      });
      for (int64_t span = 0; span < count && problem.writes_elements(); ++span) {
        passes.write(problem, at, spans.begin(span), spans.length(span), factors, stream);
      }
    });
    return;
  }

  auto* parts = runtime.workspace.take<RowStats<Real>>(rows * count);
  auto* factors = runtime.workspace.take<SoftmaxFactors<Real>>(rows);
  share<Passes>(runtime, rows * count, Passes::kSpan, [&](int64_t i, Passes& passes) HWY_ATTR {
    parts[i] = passes.gather(problem, problem.rows.offsets(i / count), spans.begin(i % count),
                             spans.length(i % count));
  });
  const FlushToZero flush;
  for (int64_t row = 0; row < rows; ++row) {
    factors[row] =
        finish(problem.rows.offsets(row), [&](int64_t span) { return parts[row * count + span]; });
  }
  if (!problem.writes_elements()) return;
  share<Passes>(runtime, rows * count, Passes::kSpan, [&](int64_t i, Passes& passes) HWY_ATTR {
    passes.write(problem, problem.rows.offsets(i / count), spans.begin(i % count),
                 spans.length(i % count), factors[i / count], stream);
  });
}

template <class Real>
void across_rows(Runtime& runtime, const SoftmaxProblem& problem, bool stream) {
  using Passes = SoftmaxPanelPasses<Real>;
  const int64_t rows = problem.rows.count;
  share<Passes>(runtime, ceil_div(rows, kPanelPositions), kPanelPositions * (problem.size + kRowCost),
                [&](int64_t tile, Passes& passes) HWY_ATTR {
                  problem.rows.for_each_run(
                      tile * kPanelPositions, std::min(rows, (tile + 1) * kPanelPositions),
                      [&](int64_t, int64_t count, const SoftmaxOffsets& at)
                          HWY_ATTR { passes.run(problem, at, count, stream); });
                });
}

template <class Real>
void run(Runtime& runtime, const SoftmaxProblem& problem) {
  const bool stream = problem.rows.count * problem.size * dtype_size(problem.input.dtype) >=
                      kSmallestStreamedOutput;
  if (problem.size == 0) {
    for (int64_t row = 0; row < problem.rows.count; ++row) {
      finish_row(problem, problem.rows.offsets(row), RowStats<Real>::empty());
    }
  } else if (problem.axis_is_inner && problem.size >= kShortestRow) {
    along_rows<Real>(runtime, problem, stream);
  } else {
    across_rows<Real>(runtime, problem, stream);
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
