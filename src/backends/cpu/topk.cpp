// topk on the CPU. Each thread takes whole rows, and threads share the scan of a single row. Only
// about k elements of a row are sorted.
#include "rules/topk.h"
#include "core/runtime.h"

#include <algorithm>

#include "backends/cpu/clear.h"
#include "backends/cpu/simd/dispatch.h"
#include "backends/cpu/simd/float_mode.h"
#include "backends/cpu/walk.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/topk.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/select-inl.h"
#include "backends/cpu/sort-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

// Up to this length, ranking a whole row costs less than finding its k-th largest first.
constexpr int64_t kLongestRankedRow = 48;
// Costs for the executor: sorting one of the k results, and the fixed work of a row.
constexpr int64_t kPickCost = 32;
constexpr int64_t kRowCost = 64;

// One worker's scratch memory, and the steps of a row.
template <class Real>
class RowRanker {
 public:
  void prepare(Runtime& runtime, const TopkProblem& problem) {
    Workspace& workspace = runtime.workspace;
    idle_threads_ = problem.rows.count == 1 ? &runtime.executor : nullptr;
    copy_ = workspace.take<Real>(problem.size);
    maxima_ = workspace.take<Real>(ScannedRow<Real>::most_blocks(problem.size));
    const int64_t most = std::min(std::max(2 * problem.k, kLongestRankedRow), problem.size);
    picked_values_ = workspace.take<Real>(most + 1);
    picked_indices_ = workspace.take<int64_t>(most + 1);
    selector_.prepare(workspace, problem.size);
    sorter_.prepare(workspace, most);
  }

  void run(const TopkProblem& given, const Rectangle<TopkProblem::kOperands>& rows) {
    const TopkProblem problem = given;  // A local copy cannot alias the outputs.
    for (int64_t row = 0; row < rows.rows; ++row) {
      for (int64_t i = 0; i < rows.length; ++i) {
        const auto at = rows.offsets(row, i);
        const InStrip input{problem.input.data, problem.input.dtype, at[TopkProblem::kInput],
                            problem.input.stride};
        const auto picks = pick(input, problem.size, problem.k);
        const int64_t* order = sorter_.order_of(picks.values, picks.count);
        for (int64_t place = 0; place < problem.k; ++place) {
          const int64_t pick = order[place];
          write_pick(problem, at, place, picks.indices != nullptr ? picks.indices[pick] : pick);
        }
      }
    }
  }

 private:
  // A short list, in the row's order, that contains the k largest elements.
  HWY_INLINE Shortlist<Real> pick(const InStrip& input, int64_t count, int64_t k) {
    if (count > std::max(2 * k, kLongestRankedRow)) return pick_from_long_row(input, count, k);
    return {load_block(input, count, copy_), nullptr, count};
  }

  HWY_NOINLINE Shortlist<Real> pick_from_long_row(const InStrip& input, int64_t count, int64_t k) {
    Real* const copy = input.is_dense<Real>() ? nullptr : copy_;
    auto row = ScannedRow<Real>::of(input, count, k, maxima_, copy, idle_threads_);
    const auto found =
        std::isnan(row.max) ? std::nullopt : selector_.shortlist(row, k, -infinity<Real>());
    if (!found) row.convert_all();
    if (std::isnan(row.max)) return pick_with_nan(row.values, count, k);
    const Shortlist<Real> list = found.value_or(Shortlist<Real>{row.values, nullptr, count});
    if (list.count <= std::max(2 * k, kLongestRankedRow)) return list;
    return pick_down_to(list, selector_.kth_largest(list.values, list.count, k), k, 0);
  }

  // Appends to the `picked` elements those above kth.value, and the first kth.missing that equal
  // it.
  Shortlist<Real> pick_down_to(const Shortlist<Real>& list, Threshold<Real> kth, int64_t k,
                               int64_t picked) {
    for_each_at_least(list.values, 0, list.count, kth.value, [&](int64_t i) HWY_ATTR {
      if (list.values[i] == kth.value) {
        if (kth.missing == 0) return true;
        --kth.missing;
      }
      picked_values_[picked] = list.values[i];
      picked_indices_[picked++] = list.indices != nullptr ? list.indices[i] : i;
      return picked < k;
    });
    return {picked_values_, picked_indices_, picked};
  }

  // NaN ranks above every number, so the NaNs are picked first and the largest numbers after them.
  Shortlist<Real> pick_with_nan(const Real* values, int64_t count, int64_t k) {
    int64_t nans = 0;
    for (int64_t i = 0; i < count && nans < k; ++i) {
      if (!std::isnan(values[i])) continue;
      picked_values_[nans] = values[i];
      picked_indices_[nans++] = i;
    }
    if (nans == k) return {picked_values_, picked_indices_, k};
    // There are more than 2 * k elements, so enough numbers are left. No comparison picks a NaN.
    return pick_down_to({values, nullptr, count},
                        selector_.kth_largest_number(values, count, k - nans), k, nans);
  }

  Executor* idle_threads_;  // Null if the other threads have rows of their own.
  Real* copy_;
  Real* maxima_;
  Real* picked_values_;
  int64_t* picked_indices_;
  Selector<Real> selector_;
  Sorter<Real> sorter_;
};

template <class Real>
void rank_rows(Runtime& runtime, const TopkProblem& problem) {
  const int64_t cost = problem.size + kPickCost * problem.k + kRowCost;
  const int workers = runtime.executor.workers(problem.rows.count, cost);
  auto* rankers = runtime.workspace.take<RowRanker<Real>>(workers);
  for (int i = 0; i < workers; ++i) rankers[i].prepare(runtime, problem);
  runtime.executor.for_each(
      problem.rows.count, cost, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
        const ExactArithmetic exact;
        for_each_rectangle(problem.rows, begin, end,
                           [&](const auto& rows) HWY_ATTR { rankers[worker].run(problem, rows); });
      });
}

}  // namespace

void topk_rows(Runtime& runtime, const TopkProblem& problem) {
  if (problem.input.dtype == DType::kFloat64) return rank_rows<double>(runtime, problem);
  rank_rows<float>(runtime, problem);
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {

void topk(Runtime& runtime, const TopkProblem& problem) {
  LK_SIMD_KERNEL(runtime.simd_target, topk_rows)(runtime, problem);
}

void topk_backward(Runtime& runtime, const TopkBackwardProblem& problem) {
  clear(runtime.executor, problem.grad.data, dtype_size(problem.grad.dtype), problem.whole_grad);
  // A thread takes whole rows, so that a repeated index causes no race. `together` is the number of
  // consecutive picks that spans the k axis, along which the gradient's stride is 0.
  const Layout<TopkBackwardProblem::kOperands>& picks = problem.picks;
  if (picks.count == 0) return;
  int64_t together = 1;
  for (int64_t axis = picks.rank - 1, inner = 1; axis >= 0; --axis) {
    inner *= picks.shape[axis];
    if (picks.strides[axis][TopkBackwardProblem::kGrad] == 0) together = inner;
  }
  constexpr int64_t kScatterCost = 8;
  runtime.executor.for_each(
      picks.count / together, together * kScatterCost, [&](int64_t begin, int64_t end, int) {
        const TopkBackwardProblem own = problem;  // A local copy cannot alias the outputs.
        for_each_rectangle(picks, begin * together, end * together, [&](const auto piece) {
          for (int64_t row = 0, pick = piece.index; row < piece.rows; ++row) {
            for (int64_t i = 0; i < piece.length; ++i)
              scatter_pick(own, pick++, piece.offsets(row, i));
          }
        });
      });
}

}  // namespace logitkit::cpu
#endif
