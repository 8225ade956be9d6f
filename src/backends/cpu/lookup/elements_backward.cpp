// A lookup's gradient as a scatter-add. One thread adds all the terms of a line, in the order of
// the ids, so the result does not depend on the thread count.
#include <algorithm>
#include <cstring>
#include <utility>

#include "backends/cpu/clear.h"
#include "backends/cpu/lookup/elements.h"
#include "backends/cpu/lookup/terms.h"
#include "backends/cpu/simd/dispatch.h"
#include "backends/cpu/simd/float_mode.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/lookup/elements_backward.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

void narrow_sums(const float* sums, int64_t count, void* grad, DType dtype, int64_t stride) {
  store_block(sums, count, {grad, dtype, 0, stride});
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {
namespace {

using Problem = LookupBackwardProblem;

// Neighbouring columns that are walked together, so that each cache line is visited once.
constexpr int64_t kColumnsInTile = 32;
// Short lines are walked together too, until their places and terms add up to this number.
constexpr int64_t kTileElements = 2048;
// A loop across fewer lines would cost more than one along each.
constexpr int64_t kFewestLines = 8;
// The executor's cost of one term, in units of one element that is copied sequentially.
constexpr int64_t kTermCost = 4;

// Scatter-adds the terms of a tile of neighbouring lines. The elements of type T are summed in type
// Sum: in the gradient itself if the types are the same, and otherwise in scratch memory.
template <class T, class Sum>
class LineAdder {
 public:
  LineAdder(const Problem& problem, SimdTarget target)
      : problem_(problem),
        places_(problem.axis.size()),
        line_step_(problem.lines.inner_stride(kTable)),
        place_step_(problem.axis.places.rank == 1 ? problem.axis.places.inner_stride(0) : 0),
        narrow_(LK_SIMD_KERNEL(target, narrow_sums)) {
    const int64_t short_lines = kTileElements / (places_ + problem.list.count);
    const bool columns = lines_are_columns(problem);
    tile_ = columns ? std::max(kColumnsInTile, short_lines) : short_lines;
    tile_ = tile_ < kFewestLines && !columns ? 1 : std::min(tile_, problem.lines.inner_size());
    // The sums lie in the gradient's order, so that a term touches as few cache lines in both.
    by_place_ = line_step_ == 1 && place_step_ == tile_ && tile_ == problem.lines.count;
    is_packed_ =
        by_place_ || (places_ == 1 ? line_step_ == 1 : place_step_ == 1 && line_step_ == places_);
    const bool covers = problem.lines.count * places_ == problem.whole_grad.count;
    writes_whole_ = covers && problem.lines.count > 1 && (place_step_ != 0 || places_ == 1) &&
                    (kInPlace ? is_packed_ : places_ <= kPlacesPerTerm * problem.list.count);
  }

  int64_t tile() const { return tile_; }
  // Whether `add` writes every element of the gradient. If not, the caller must clear it first.
  bool writes_whole() const { return writes_whole_; }
  int64_t sums_size() const { return kInPlace ? 0 : places_ * tile_; }

  void add(const Offsets<4>& first, int64_t count, Sum* sums) const {
    T* const origin = static_cast<T*>(problem_.grad) + first[kTable];
    if (problem_.axis.places.rank > 1) {
      add(first, count, sums,
          [=, line_step = line_step_, &axis = problem_.axis](int64_t line, int64_t place) -> T& {
            return origin[line * line_step + place_offset(axis, place)];
          });
    } else {
      add(first, count, sums,
          [=, line_step = line_step_, place_step = place_step_](int64_t line, int64_t place) -> T& {
            return origin[line * line_step + place * place_step];
          });
    }
  }

 private:
  static constexpr bool kInPlace = std::is_same_v<T, Sum>;
  // Up to this ratio, rounding all sums on vectors is faster than visiting only the used ones.
  static constexpr int64_t kPlacesPerTerm = 16;

  // `grad(line, place)` is an element of the gradient.
  template <class Grad>
  void add(const Offsets<4>& first, int64_t count, Sum* sums, const Grad grad) const {
    const auto* const upstream = static_cast<const T*>(problem_.upstream);
    const auto sum = [sums, line_step = by_place_ ? 1 : places_,
                      place_step = by_place_ ? count : 1](int64_t line, int64_t place) -> Sum& {
      return sums[line * line_step + place * place_step];
    };
    const auto visit = [&](auto visitor) { for_each_term(problem_, first, count, visitor); };
    const auto add_to_sums = [&] {
      std::fill_n(sums, count * places_, Sum{0});
      visit([=](int64_t line, int64_t place, int64_t at) {
        sum(line, place) += widen(upstream[at]);
      });
    };
    if constexpr (kInPlace) {
      if (writes_whole_) std::memset(&grad(0, 0), 0, count * places_ * sizeof(T));
      visit([=](int64_t line, int64_t place, int64_t at) { grad(line, place) += upstream[at]; });
    } else if constexpr (std::is_same_v<Sum, double>) {
      add_to_sums();
      for (int64_t line = 0; line < count; ++line) {
        for (int64_t i = 0; i < places_; ++i) grad(line, i) = narrow<T>(sum(line, i));
      }
    } else if (writes_whole_) {
      add_to_sums();
      const int64_t together = is_packed_ ? count : 1;
      for (int64_t line = 0; line < count; line += together) {
        narrow_(&sum(line, 0), together * places_, &grad(line, 0), problem_.dtype,
                is_packed_ ? 1 : place_step_);
      }
    } else {
      // Only the places that occur are touched. The first pass uses the cleared gradient as a flag
      // for "this sum has started", and the second overwrites the flag with the result.
      visit([=](int64_t line, int64_t place, int64_t at) {
        const bool started = std::exchange(grad(line, place).bits, 1) != 0;
        sum(line, place) = (started ? sum(line, place) : 0) + widen(upstream[at]);
      });
      visit([=](int64_t line, int64_t place, int64_t /*at*/) {
        grad(line, place) = narrow<T>(sum(line, place));
      });
    }
  }

  const Problem& problem_;
  int64_t places_;
  int64_t line_step_;
  int64_t place_step_;  // 0 if the places have several axes.
  int64_t tile_;
  bool by_place_;   // Whether one tile is the whole gradient, with its lines as columns.
  bool is_packed_;  // Whether a tile of the gradient is contiguous, in the order of the sums.
  bool writes_whole_;
  void (*narrow_)(const float*, int64_t, void*, DType, int64_t);
};

template <class T, class Sum>
void scatter_add(Runtime& runtime, const Problem& problem) {
  const Layout<4>& lines = problem.lines;
  const auto clear_grad = [&] {
    clear(runtime.executor, problem.grad, sizeof(T), problem.whole_grad);
  };
  if (lines.count == 0 || problem.list.count == 0) return clear_grad();
  const LineAdder<T, Sum> adder(problem, runtime.simd_target);
  if (!adder.writes_whole()) clear_grad();
  const int64_t tile = adder.tile();
  const int64_t tiles = ceil_div(lines.count, tile);
  const int64_t cost =
      tile * (problem.list.count * kTermCost + (adder.writes_whole() ? problem.axis.size() : 0));
  Sum* sums =
      runtime.workspace.take<Sum>(adder.sums_size() * runtime.executor.workers(tiles, cost));
  runtime.executor.for_each(tiles, cost, [&](int64_t begin, int64_t end, int worker) {
    const ExactArithmetic exact;
    for (int64_t line = begin * tile; line < end * tile; line += tile) {
      lines.for_each_run(line, std::min(line + tile, lines.count),
                         [&](int64_t /*at*/, int64_t count, Offsets<4> first) {
                           adder.add(first, count, sums + worker * adder.sums_size());
                         });
    }
  });
}

}  // namespace

void add_elements(Runtime& runtime, const LookupBackwardProblem& given) {
  Problem problem = given;
  // Lines may be visited in any order. A tile of short lines runs along the last axis, so the
  // longer of the last two axes goes there.
  Layout<4>& lines = problem.lines;
  if (const int last = lines.rank - 1;
      last > 0 && lines.shape[last] < std::min(kFewestLines, lines.shape[last - 1]) &&
      problem.axis.size() + problem.list.count < kTileElements / kColumnsInTile) {
    std::swap(lines.shape[last], lines.shape[last - 1]);
    std::swap(lines.strides[last], lines.strides[last - 1]);
  }
  // With this many terms for each place, a running sum in float would lose accuracy.
  const bool needs_double = problem.list.count > kTermsInGroup * problem.axis.size();
  visit_float(problem.dtype, [&]<class T>(T /*type*/) {
    if (needs_double) return scatter_add<T, double>(runtime, problem);
    scatter_add<T, RealOf<T>>(runtime, problem);
  });
}

}  // namespace logitkit::cpu
#endif
