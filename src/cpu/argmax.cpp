// argmax, argmin and count_nan on the CPU. Vectors run along a long row that lies together in
// memory, and otherwise across neighbouring rows.
#include "cpu/argmax.h"

#include <algorithm>

#include "cpu/dispatch.h"
#include "cpu/exact_arithmetic.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/argmax.cpp"
#include <hwy/foreach_target.h>

#include "cpu/panel-inl.h"
#include "cpu/select-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

using Problem = ArgmaxProblem;

// Only the best block of a run is read again, for the index.
constexpr int64_t kSearchBlock = 1024;
// The unit in which threads share a row.
constexpr int64_t kSearchSpan = 32768;
// Elements that are searched in the time that the executor counts as one.
constexpr int64_t kSearchedPerCost = 2;

// `first` is the index of the run's first element.
template <bool kLargest, class T, class Real = RealOf<T>>
HWY_NOINLINE Ranked best_of_run(const T* values, int64_t count, int64_t first) {
  Real best = widen(values[0]);
  int64_t best_block = 0;
  for (int64_t i = 0; i < count && !std::isnan(best); i += kSearchBlock) {
    const Real found = block_extreme<kLargest>(values + i, std::min(kSearchBlock, count - i));
    if (kLargest ? found <= best : found >= best) continue;
    best = found;
    best_block = i;
  }
  return {order_key(kLargest ? best : -best),
          first + best_block + find_first(values + best_block, count - best_block, best)};
}

template <class T>
Ranked search_dense(Search search, const T* values, int64_t count, int64_t first) {
  if (search == Search::kCountNaN) return {0, count_nans(values, count)};
  return search == Search::kLargest ? best_of_run<true>(values, count, first)
                                    : best_of_run<false>(values, count, first);
}

// Searches elements [begin, end) of the row at `offset`.
template <class T>
Ranked search_span(const Problem& problem, int64_t offset, int64_t begin, int64_t end) {
  const int64_t stride = problem.along.inner_stride(0);
  Ranked result{};
  problem.along.for_each_run(begin, end, [&](int64_t first, int64_t count, Offsets<1> at) HWY_ATTR {
    const T* run = static_cast<const T*>(problem.input) + offset + at[0];
    if (stride == 1) {
      result = problem.merge(result, search_dense(problem.search, run, count, first));
      return;
    }
    T dense[kSearchBlock];
    for (int64_t i = 0; i < count; i += kSearchBlock) {
      const int64_t length = std::min(kSearchBlock, count - i);
      for (int64_t j = 0; j < length; ++j) dense[j] = run[(i + j) * stride];
      result = problem.merge(result, search_dense(problem.search, dense, length, first + i));
    }
  });
  return result;
}

template <class T>
void search_rows(Runtime& runtime, const Problem& problem) {
  const int64_t rows = problem.rows.count;
  const int64_t size = problem.along.count;
  const int64_t spans = ceil_div(size, kSearchSpan);
  if (spans <= 1) {
    runtime.executor.for_each(rows, size / kSearchedPerCost + 16, [&](int64_t begin, int64_t end, int) HWY_ATTR {
      const ExactArithmetic exact;
      for (int64_t row = begin; row < end; ++row) {
        const auto at = problem.rows.offsets(row);
        problem.write(at, search_span<T>(problem, at[Problem::kInput], 0, size).index);
      }
    });
    return;
  }
  auto* parts = runtime.workspace.take<Ranked>(rows * spans);
  runtime.executor.for_each(rows * spans, kSearchSpan / kSearchedPerCost, [&](int64_t begin, int64_t end, int) HWY_ATTR {
    const ExactArithmetic exact;
    // Neighbouring spans of a row are searched as one, and the first gets the result.
    std::fill(parts + begin, parts + end, Ranked{});
    for (int64_t item = begin; item < end;) {
      const int64_t span = item % spans;
      const int64_t taken = std::min(end - item, spans - span);
      parts[item] = search_span<T>(problem, offset_of(problem.rows, Problem::kInput, item / spans),
                                   span * kSearchSpan, std::min(size, (span + taken) * kSearchSpan));
      item += taken;
    }
  });
  for (int64_t row = 0; row < rows; ++row) {
    Ranked result{};
    for (int64_t span = 0; span < spans; ++span) {
      result = problem.merge(result, parts[row * spans + span]);
    }
    problem.write(problem.rows.offsets(row), result.index);
  }
}

// One worker's scratch memory, and the search of up to kPanelPositions neighbouring rows.
template <class Real>
class PanelSearch {
 public:
  // Lanes past the last row are read, though never used.
  void prepare() { std::fill_n(panel_, kShortestRow * kPanelPitch, Real{0}); }

  void run(const Problem& problem, int64_t rows, Offsets<Problem::kOperands> at) {
    const int64_t size = problem.along.count;
    const int64_t stride = problem.along.inner_stride(0);
    std::fill_n(best_, kPanelPositions, -infinity<Real>());
    std::fill_n(results_, rows, 0);
    for (int64_t first = 0; first < size; first += kShortestRow) {
      const int64_t count = std::min(kShortestRow, size - first);
      const InStrip positions{problem.input, problem.dtype, at[Problem::kInput] + first * stride,
                              problem.rows.inner_stride(Problem::kInput)};
      load_panel<Real>({positions, stride, rows, count}, panel_, staging_);
      if (problem.search == Search::kCountNaN) {
        count_panel(rows, count);
        for (int64_t p = 0; p < rows; ++p) results_[p] += found_[p];
      } else {
        search_panel(rows, count, problem.search == Search::kLargest ? 1 : -1);
        for (int64_t p = 0; p < rows; ++p) {
          results_[p] = found_[p] >= 0 ? first + found_[p] : results_[p];
        }
      }
    }
    for (int64_t p = 0; p < rows; ++p) {
      problem.write(at, results_[p]);
      for (int i = 0; i < Problem::kOperands; ++i) at.of[i] += problem.rows.inner_stride(i);
    }
  }

 private:
  using Index = hwy::MakeSigned<Real>;

  // Plain loops across the rows, which the compiler turns into vectors.
  void count_panel(int64_t rows, int64_t count) {
    std::fill_n(found_, rows, 0);
    for (int64_t c = 0; c < count; ++c) {
      const Real* values = panel_ + c * kPanelPitch;
      for (int64_t p = 0; p < rows; ++p) found_[p] += values[p] != values[p] ? 1 : 0;
    }
  }

  // `found_` is -1 where the best so far stays.
  void search_panel(int64_t rows, int64_t count, Real sign) {
    const Tag<Index> indices;
    std::fill_n(found_, kPanelPositions, -1);
    for (int64_t c = 0; c < count; ++c) {
      for (int64_t p = 0; p < rows; p += kLanes<Real>) {
        const auto value = load(panel_ + c * kPanelPitch + p) * splat(sign);
        const auto best = load(best_ + p);
        const auto wins = hn::AndNot(hn::Le(value, best), hn::Eq(best, best));
        store(hn::IfThenElse(wins, value, best), best_ + p);
        hn::StoreU(hn::IfThenElse(hn::RebindMask(indices, wins), splat(static_cast<Index>(c)),
                                  hn::LoadU(indices, found_ + p)),
                   indices, found_ + p);
      }
    }
  }

  alignas(kCacheLine) Real panel_[kShortestRow * kPanelPitch];
  Real staging_[kShortestRow * kPanelPositions];
  Real best_[kPanelPositions];
  Index found_[kPanelPositions];
  int64_t results_[kPanelPositions];
};

template <class Real>
void search_panels(Runtime& runtime, const Problem& problem) {
  const int64_t rows = problem.rows.count;
  const int64_t tiles = ceil_div(rows, kPanelPositions);
  const int64_t cost = kPanelPositions * (problem.along.count + 4);
  const int workers = runtime.executor.workers(tiles, cost);
  auto* searches = runtime.workspace.take<PanelSearch<Real>>(workers);
  for (int i = 0; i < workers; ++i) searches[i].prepare();
  runtime.executor.for_each(tiles, cost, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
    const ExactArithmetic exact;
    for (int64_t tile = begin; tile < end; ++tile) {
      problem.rows.for_each_run(tile * kPanelPositions, std::min(rows, (tile + 1) * kPanelPositions),
                                [&](int64_t, int64_t count, Offsets<Problem::kOperands> at)
                                    HWY_ATTR { searches[worker].run(problem, count, at); });
    }
  });
}

}  // namespace

void search_tensor(Runtime& runtime, const Problem& problem) {
  // A panel pays only if its rows fill vectors.
  const bool across = problem.rows.inner_size() >= kShortestRow / 2 &&
                      (!problem.axis_is_inner || problem.along.count < kShortestRow);
  visit_float(problem.dtype, [&](auto type) HWY_ATTR {
    if (across) return search_panels<RealOf<decltype(type)>>(runtime, problem);
    search_rows<decltype(type)>(runtime, problem);
  });
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {

void argmax(Runtime& runtime, const ArgmaxProblem& problem) {
  LK_SIMD_KERNEL(runtime.simd_target, search_tensor)(runtime, problem);
}

}  // namespace logitkit::cpu
#endif
