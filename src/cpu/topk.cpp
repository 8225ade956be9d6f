// topk on the CPU, a row to a thread. Only about k elements are ever sorted.
#include "cpu/topk.h"

#include <algorithm>

#include "cpu/dispatch.h"
#include "cpu/exact_arithmetic.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/topk.cpp"
#include <hwy/foreach_target.h>

#include "cpu/select-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

// Up to this length a heap is faster than passes of vectors.
constexpr int64_t kLongestHeapRow = 32;
// What sorting costs for each of the k, counted in elements read.
constexpr int64_t kPickCost = 32;

constexpr auto kAhead = [](const Ranked& a, const Ranked& b) { return a.is_ahead_of(b); };

// One worker's scratch memory, and the steps of a row.
template <class Real>
class RowRanker {
 public:
  void prepare(Workspace& workspace, const TopkProblem& problem) {
    copy_ = workspace.take<Real>(problem.size);
    maxima_ = workspace.take<Real>(ScannedRow<Real>::most_blocks(problem.size));
    picks_ = workspace.take<Ranked>(std::min(2 * problem.k, problem.size));
    selector_.prepare(workspace, problem.size);
  }

  void run(const TopkProblem& problem, int64_t row) {
    const auto at = problem.rows.offsets(row);
    const InStrip input{problem.input.data, problem.input.dtype, at[TopkProblem::kInput],
                        problem.input.stride};
    const int64_t picked = pick(load_block(input, problem.size, copy_), problem.size, problem.k);
    std::sort(picks_, picks_ + picked, kAhead);
    for (int64_t place = 0; place < problem.k; ++place) {
      problem.write(at, place, picks_[place].index);
    }
  }

 private:
  // Puts the k largest, and at most k more, in `picks_`. Returns how many.
  int64_t pick(const Real* values, int64_t count, int64_t k) {
    if (count <= 2 * k) return pick_all({values, nullptr, count});
    if (count <= kLongestHeapRow) return pick_by_heap(values, count, k);
    const auto row = ScannedRow<Real>::of(values, count, k, maxima_);
    if (std::isnan(row.max)) return pick_by_heap(values, count, k);
    const Shortlist<Real> list = selector_.shortlist(row, k, -infinity<Real>())
                                     .value_or(Shortlist<Real>{values, nullptr, count});
    if (list.count <= 2 * k) return pick_all(list);

    Threshold<Real> kth = selector_.kth_largest(list.values, list.count, k);
    int64_t picked = 0;
    for_each_at_least(list.values, 0, list.count, kth.value, [&](int64_t i) HWY_ATTR {
      if (list.values[i] == kth.value) {
        if (kth.missing == 0) return true;
        --kth.missing;
      }
      picks_[picked++] = ranked(list, i);
      return picked < k;
    });
    return picked;
  }

  static Ranked ranked(const Shortlist<Real>& list, int64_t i) {
    return {order_key(list.values[i]), list.indices != nullptr ? list.indices[i] : i};
  }

  int64_t pick_all(const Shortlist<Real>& list) {
    for (int64_t i = 0; i < list.count; ++i) picks_[i] = ranked(list, i);
    return list.count;
  }

  // Keys rank NaN too, which comparisons of vectors do not.
  int64_t pick_by_heap(const Real* values, int64_t count, int64_t k) {
    pick_all({values, nullptr, k});
    std::make_heap(picks_, picks_ + k, kAhead);
    for (int64_t i = k; i < count; ++i) {
      const Ranked next{order_key(values[i]), i};
      if (next.key <= picks_[0].key) continue;
      std::pop_heap(picks_, picks_ + k, kAhead);
      picks_[k - 1] = next;
      std::push_heap(picks_, picks_ + k, kAhead);
    }
    return k;
  }

  Real* copy_;
  Real* maxima_;
  Ranked* picks_;
  Selector<Real> selector_;
};

template <class Real>
void rank_rows(Runtime& runtime, const TopkProblem& problem) {
  const int64_t cost = problem.size + kPickCost * problem.k;
  const int workers = runtime.executor.workers(problem.rows.count, cost);
  auto* rankers = runtime.workspace.take<RowRanker<Real>>(workers);
  for (int i = 0; i < workers; ++i) rankers[i].prepare(runtime.workspace, problem);
  runtime.executor.for_each(problem.rows.count, cost,
                            [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
                              const ExactArithmetic exact;
                              for (int64_t row = begin; row < end; ++row) {
                                rankers[worker].run(problem, row);
                              }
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
  const Layout<1>& whole = problem.whole_grad;
  const int64_t stride = whole.inner_stride(0);
  runtime.executor.for_each(whole.count, 1, [&](int64_t begin, int64_t end, int) {
    visit_float(problem.grad.dtype, [&](auto zero) {
      whole.for_each_run(begin, end, [&](int64_t, int64_t count, Offsets<1> at) {
        auto* run = static_cast<decltype(zero)*>(problem.grad.data) + at[0];
        for (int64_t i = 0; i < count; ++i) run[i * stride] = zero;
      });
    });
  });
  // On one thread, so that even an index that is repeated causes no race.
  for (int64_t pick = 0; pick < problem.picks.count; ++pick) problem.scatter(pick);
}

}  // namespace logitkit::cpu
#endif
