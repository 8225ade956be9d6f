// argmax, argmin and count_nan on the CPU. A long contiguous row is vectorised along the row.
// Short or strided rows are transposed into a panel, with one row in each lane.
#include "rules/argmax.h"
#include "core/runtime.h"

#include <algorithm>

#include "backends/cpu/simd/dispatch.h"
#include "backends/cpu/simd/float_mode.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/argmax.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/rows/panel-inl.h"
#include "backends/cpu/select-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

using Problem = ArgmaxProblem;

// The first pass finds the extreme of each block, and only the winning block is read again.
constexpr int64_t kSearchBlock = 1024;
// The unit in which threads share a row.
constexpr int64_t kSearchSpan = 32768;
// The search covers this many elements in one unit of the executor's cost.
constexpr int64_t kSearchedPerCost = 2;
// The fixed work of a row, for the executor: when it is searched alone, and in a panel.
constexpr int64_t kRowCost = 160;
constexpr int64_t kPanelRowCost = 16;
// Below this length, transposing dense rows into a panel costs less than a search for each.
constexpr int64_t kShortestSearchedBytes = 512;
constexpr int64_t kFewestPanelRows = 16;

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
      result = merge_found(problem.search, result, search_dense(problem.search, run, count, first));
      return;
    }
    T dense[kSearchBlock];
    for (int64_t i = 0; i < count; i += kSearchBlock) {
      const int64_t length = std::min(kSearchBlock, count - i);
      for (int64_t j = 0; j < length; ++j) dense[j] = run[(i + j) * stride];
      result = merge_found(problem.search, result,
                           search_dense(problem.search, dense, length, first + i));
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
    runtime.executor.for_each(
        rows, size / kSearchedPerCost + kRowCost, [&](int64_t begin, int64_t end, int) HWY_ATTR {
          const ExactArithmetic exact;
          for (int64_t row = begin; row < end; ++row) {
            const auto at = problem.rows.offsets(row);
            write_found(problem, at, search_span<T>(problem, at[Problem::kInput], 0, size).index);
          }
        });
    return;
  }
  auto* parts = runtime.workspace.take<Ranked>(rows * spans);
  runtime.executor.for_each(
      rows * spans, kSearchSpan / kSearchedPerCost, [&](int64_t begin, int64_t end, int) HWY_ATTR {
        const ExactArithmetic exact;
        // Consecutive spans of a row are searched together. The first span's slot gets the result.
        std::fill(parts + begin, parts + end, Ranked{});
        for (int64_t item = begin; item < end;) {
          const int64_t span = item % spans;
          const int64_t taken = std::min(end - item, spans - span);
          parts[item] =
              search_span<T>(problem, offset_of(problem.rows, Problem::kInput, item / spans),
                             span * kSearchSpan, std::min(size, (span + taken) * kSearchSpan));
          item += taken;
        }
      });
  for (int64_t row = 0; row < rows; ++row) {
    Ranked result{};
    for (int64_t span = 0; span < spans; ++span) {
      result = merge_found(problem.search, result, parts[row * spans + span]);
    }
    write_found(problem, problem.rows.offsets(row), result.index);
  }
}

// One worker's scratch memory, and the search of a tile of rows.
template <class Real>
class PanelSearch {
 public:
  void run(const Problem& problem, int64_t index) {
    tile_.locate(problem.rows, index, kTilePositions);
    const int64_t rows = tile_.size;
    const int64_t size = problem.along.count;
    const AxisTensor<const void> input{problem.input, problem.dtype, problem.along.inner_stride(0)};
    std::fill_n(best_, kTilePositions, -infinity<Real>());
    std::fill_n(results_, rows, 0);
    for (int64_t first = 0; first < size; first += kSearchedClasses) {
      const int64_t count = std::min(kSearchedClasses, size - first);
      load_panel(patch_of(tile_, input, Problem::kInput, first, count), +panel_);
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
    write(problem);
  }

 private:
  using Index = hwy::MakeSigned<Real>;
  static constexpr int64_t kN = kLanes<Real>;
  // A panel with this many classes stays in the L1 cache.
  static constexpr int64_t kSearchedClasses = 24;

  // A plain loop across the rows, which the compiler turns into vectors.
  void count_panel(int64_t rows, int64_t count) {
    std::fill_n(found_, rows, 0);
    for (int64_t c = 0; c < count; ++c) {
      const Real* values = panel_ + c * kPanelPitch;
      for (int64_t p = 0; p < rows; ++p) found_[p] += values[p] != values[p] ? 1 : 0;
    }
  }

  // Sets `found_` to the class of a row's new best, or to -1 if it has none in this panel. Each
  // step depends on the one before, so two vectors of rows are interleaved.
  void search_panel(int64_t rows, int64_t count, Real sign) {
    const Tag<Index> indices;
    const auto step = [&](const Real* values, Vec<Index> c, Vec<Real>& best, Vec<Index>& found)
                          HWY_ATTR {
                            const auto value = load(values) * splat(sign);
                            const auto wins = hn::AndNot(hn::Le(value, best), hn::Eq(best, best));
                            best = hn::IfThenElse(wins, value, best);
                            found = hn::IfThenElse(hn::RebindMask(indices, wins), c, found);
                          };
    for (int64_t p = 0; p < rows; p += 2 * kN) {
      Pair<Real> best = load_pair(best_ + p);
      Pair<Index> found{splat(Index{-1}), splat(Index{-1})};
      auto c = splat(Index{0});
      for (int64_t at = p; at < count * kPanelPitch; at += kPanelPitch, c = c + splat(Index{1})) {
        step(panel_ + at, c, best.first, found.first);
        step(panel_ + at + kN, c, best.second, found.second);
      }
      store_pair(best, best_ + p);
      hn::StoreU(found.first, indices, found_ + p);
      hn::StoreU(found.second, indices, found_ + p + kN);
    }
  }

  void write(const Problem& given) const {
    const Problem problem = given;  // A local copy cannot alias the outputs.
    for (const Run& run : tile_.runs()) {
      for (int64_t i = 0; i < run.length; ++i) {
        write_found(problem, tile_.offsets<Problem::kOperands>(run, i), results_[run.at + i]);
      }
    }
  }

  alignas(kCacheLine) Real panel_[kSearchedClasses * kPanelPitch];
  Real best_[kTilePositions];
  Index found_[kTilePositions];
  int64_t results_[kTilePositions];
  TilePositions tile_;
};

template <class Real>
void search_panels(Runtime& runtime, const Problem& problem) {
  const int64_t tiles = ceil_div(problem.rows.count, kTilePositions);
  const int64_t cost = kTilePositions * (problem.along.count + kPanelRowCost);
  auto* searches = runtime.workspace.take<PanelSearch<Real>>(runtime.executor.workers(tiles, cost));
  runtime.executor.for_each(tiles, cost, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
    const ExactArithmetic exact;
    for (int64_t tile = begin; tile < end; ++tile) searches[worker].run(problem, tile);
  });
}

}  // namespace

void search_tensor(Runtime& runtime, const Problem& problem) {
  const bool transposes_quickly =
      problem.along.inner_stride(0) == 1 &&
      problem.along.count * std::max(4, dtype_size(problem.dtype)) < kShortestSearchedBytes;
  // A panel is only faster if there are enough rows to fill its vectors.
  const bool across = problem.rows.count >= kFewestPanelRows &&
                      (problem.along.count < kShortestRow || transposes_quickly ||
                       (!problem.axis_is_inner && problem.rows.inner_size() >= kFewestPanelRows));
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
