// A lookup's gradient whose terms are added where they fall. One thread takes all of a line's, in
// the order of the list.
#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "backends/cpu/clear.h"
#include "backends/cpu/lookup_elements.h"
#include "backends/cpu/lookup_terms.h"
#include "backends/cpu/simd/dispatch.h"
#include "backends/cpu/simd/float_mode.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/lookup_elements_backward.cpp"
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
// Short lines are walked together too, as many as have this many places and terms.
constexpr int64_t kTileElements = 2048;
// A loop across fewer lines would cost more than one along each.
constexpr int64_t kFewestLines = 8;
// What a term costs, counted in elements that are copied in order.
constexpr int64_t kTermCost = 4;

// Adds the terms of neighbouring lines where they fall.
template <class T>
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
    is_packed_ = places_ == 1 ? line_step_ == 1 : place_step_ == 1 && line_step_ == places_;
    is_crowded_ = sizeof(T) < 8 && problem.list.count > kTermsInGroup * places_;
    const bool covers = problem.lines.count * places_ == problem.whole_grad.count;
    writes_whole_ = covers && problem.lines.count > 1 && (place_step_ != 0 || places_ == 1) &&
                    (kIsHalf ? places_ <= kPlacesPerTerm * problem.list.count : is_packed_);
  }

  int64_t tile() const { return tile_; }
  // Whether `add` writes every element, while it is in the cache. If not, they must be cleared.
  bool writes_whole() const { return writes_whole_; }
  // In floats. Half-precision sums are kept in one, and crowded ones in the room of two.
  int64_t sums_size() const { return (is_crowded_ ? 2 : kIsHalf ? 1 : 0) * places_ * tile_; }

  void add(const Offsets<4>& first, int64_t count, float* sums) const {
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
  static constexpr bool kIsHalf = !std::is_floating_point_v<T>;
  // Up to here, rounding every sum on vectors costs less than finding those that occur.
  static constexpr int64_t kPlacesPerTerm = 16;

  // `grad(line, place)` is an element of the gradient.
  template <class Grad>
  void add(const Offsets<4>& first, int64_t count, float* sums, const Grad grad) const {
    const auto* const upstream = static_cast<const T*>(problem_.upstream);
    const auto sum = [sums, places = places_](int64_t line, int64_t place) -> float& {
      return sums[line * places + place];
    };
    const auto visit = [&](auto visitor) { for_each_term(problem_, first, count, visitor); };
    if (is_crowded_) {
      auto* const wide = reinterpret_cast<double*>(sums);
      std::uninitialized_fill_n(wide, count * places_, 0.0);
      visit([=, places = places_](int64_t line, int64_t place, int64_t at) {
        wide[line * places + place] += widen(upstream[at]);
      });
      for (int64_t i = 0; i < count * places_; ++i)
        grad(i / places_, i % places_) = narrow<T>(wide[i]);
    } else if constexpr (!kIsHalf) {
      if (writes_whole_) std::memset(&grad(0, 0), 0, count * places_ * sizeof(T));
      visit([=](int64_t line, int64_t place, int64_t at) { grad(line, place) += upstream[at]; });
    } else if (writes_whole_) {
      std::fill_n(sums, count * places_, 0.0F);
      visit([=](int64_t line, int64_t place, int64_t at) {
        sum(line, place) += widen(upstream[at]);
      });
      const int64_t together = is_packed_ ? count : 1;
      for (int64_t line = 0; line < count; line += together) {
        narrow_(&sum(line, 0), together * places_, &grad(line, 0), problem_.dtype,
                is_packed_ ? 1 : place_step_);
      }
    } else {
      // Only the places that occur are touched. The cleared gradient marks the sums that have
      // begun, until the second pass overwrites it.
      visit([=](int64_t line, int64_t place, int64_t at) {
        const bool begun = std::exchange(grad(line, place).bits, 1) != 0;
        sum(line, place) = (begun ? sum(line, place) : 0) + widen(upstream[at]);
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
  bool is_packed_;
  bool is_crowded_;  // Whether places get so many terms that a running sum in float would drift.
  bool writes_whole_;
  void (*narrow_)(const float*, int64_t, void*, DType, int64_t);
};

template <class T>
void add_in_place(Runtime& runtime, const Problem& problem) {
  const Layout<4>& lines = problem.lines;
  const auto clear_grad = [&] {
    clear(runtime.executor, problem.grad, sizeof(T), problem.whole_grad);
  };
  if (lines.count == 0 || problem.list.count == 0) return clear_grad();
  const LineAdder<T> adder(problem, runtime.simd_target);
  if (!adder.writes_whole()) clear_grad();
  const int64_t tile = adder.tile();
  const int64_t tiles = ceil_div(lines.count, tile);
  const int64_t cost =
      tile * (problem.list.count * kTermCost + (adder.writes_whole() ? problem.axis.size() : 0));
  float* sums =
      runtime.workspace.take<float>(adder.sums_size() * runtime.executor.workers(tiles, cost));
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
  // The order of lines is free, and tiles of short ones need a long last axis.
  Layout<4>& lines = problem.lines;
  if (const int last = lines.rank - 1;
      last > 0 && lines.shape[last] < std::min(kFewestLines, lines.shape[last - 1]) &&
      problem.axis.size() + problem.list.count < kTileElements / kColumnsInTile) {
    std::swap(lines.shape[last], lines.shape[last - 1]);
    std::swap(lines.strides[last], lines.strides[last - 1]);
  }
  visit_float(problem.dtype, [&](auto type) { add_in_place<decltype(type)>(runtime, problem); });
}

}  // namespace logitkit::cpu
#endif
