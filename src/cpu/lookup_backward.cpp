// The gradient of a lookup on the CPU. Each element of it is summed by one thread, in an order that
// only the ids decide. Rows are summed after sorting the ids, so that each is written once. Single
// elements are added where they fall.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <span>
#include <utility>

#include "cpu/clear.h"
#include "cpu/dispatch.h"
#include "cpu/lookup.h"
#include "cpu/walk.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/lookup_backward.cpp"
#include <hwy/foreach_target.h>

#include "cpu/blocks-inl.h"

#ifndef LOGITKIT_CPU_LOOKUP_BACKWARD_ONCE_
#define LOGITKIT_CPU_LOOKUP_BACKWARD_ONCE_
namespace logitkit::cpu {

struct Term {
  int64_t place;
  int64_t offset;  // In upstream.
};

// Columns that are summed at a time. With the sums of groups they stay in the L1 cache.
inline constexpr int64_t kColumns = 1024;

}  // namespace logitkit::cpu
#endif

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

// Each is a stream of its own for the processor to follow.
constexpr int64_t kMostTermsInRegisters = 8;
static_assert(kMostTermsInRegisters < kTermsInGroup);
constexpr int64_t kMostTermsAhead = 16;

void clear_bytes(char* to, int64_t bytes, bool stream) {
  int64_t done = 0;
  if (stream && bytes >= kShortestStreamedBytes) {
    done = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kCacheLine);
    if (done > 0) std::memset(to, 0, done);
    for (; done + kCacheLine <= bytes; done += kCacheLine) {
      for (int64_t i = 0; i < kCacheLine; i += 4 * kLanes<uint32_t>)
        put<true>(splat(0U), to + done + i);
    }
  }
  if (done < bytes) std::memset(to + done, 0, bytes - done);
}

// Some columns of upstream.
template <class T, class Real = RealOf<T>>
struct Columns {
  const T* upstream;
  int64_t stride;
  int64_t count;

  // Adds [term, end) to `sums`: whole groups of this level, then the rest.
  template <int kLevel>
  void add(const Term* term, const Term* end, Real* sums) const {
    constexpr int64_t kTerms = terms_at_level(kLevel);
    alignas(kCacheLine) Real part[kColumns];
    for (; end - term >= kTerms; term += kTerms) {
      const Real* addend = part;
      if constexpr (kLevel == 0) {
        if (term + 1 < end) ask_for(term[1]);
        addend = load_block({upstream, dtype_of<T>(), term->offset, stride}, count, part);
      } else {
        std::fill_n(part, count, Real{0});
        add<kLevel - 1>(term, term + kTerms, part);
      }
      for (int64_t i = 0; i < count; ++i) sums[i] += addend[i];
    }
    if constexpr (kLevel > 0) add<kLevel - 1>(term, end, sums);
  }

  // A few terms are summed in registers, in the same order.
  HWY_INLINE void sum_into(const Term* first, const Term* end, const OutStrip& to,
                           bool stream) const {
    if (end - first > kMostTermsInRegisters || (count >= kLanes<Real> && stride * to.stride != 1) ||
        stride < 0) {
      return sum_in_memory(first, end, to, stream);
    }
    T* const out = to.as<T>();
    if (count >= kLanes<Real>) {
      return write_elements(out, count, stream, NoPrefetch(), [&](int64_t i) HWY_ATTR {
        auto sum = splat(Real{0});
        for (const Term* term = first; term < end; ++term) {
          sum = sum + load(upstream + term->offset + i);
        }
        return sum;
      });
    }
    Real sums[kLanes<Real>] = {};
    for (const Term* term = first; term < end; ++term) {
      for (int64_t i = 0; i < count; ++i) sums[i] += widen(upstream[term->offset + i * stride]);
    }
    for (int64_t i = 0; i < count; ++i) out[i * to.stride] = narrow<T>(sums[i]);
  }

  HWY_NOINLINE void sum_in_memory(const Term* first, const Term* end, const OutStrip& to,
                                  bool stream) const {
    alignas(kCacheLine) Real sums[kColumns];
    std::fill_n(sums, count, Real{0});
    add<kGroupLevels>(first, end, sums);
    store_block(sums, count, to, stream);
  }

  HWY_INLINE void ask_for(const Term& term) const {
    const int64_t bytes = stride == 1 ? count * int64_t{sizeof(T)} : 1;
    for (int64_t byte = 0; byte < bytes; byte += kCacheLine) prefetch(upstream + term.offset, byte);
    prefetch(upstream + term.offset, bytes - 1);
  }
};

template <class T>
HWY_NOINLINE void sum_rows_of(const LookupBackwardProblem& problem, std::span<const Term> terms,
                              int64_t begin, int64_t end) {
  const Layout<4>& lines = problem.lines;
  const IdAxis axis = problem.axis;
  const int64_t width = lines.inner_size();
  const int64_t tiles = ceil_div(width, kColumns);
  const int64_t places = axis.size();
  const bool stream = problem.whole_grad.count * int64_t{sizeof(T)} >= kSmallestStreamedOutput;
  const int64_t stride = lines.inner_stride(kResult);
  const int64_t ahead = std::min(ceil_div(kPrefetchBytes / 2, width * sizeof(T)), kMostTermsAhead);
  const Term* const end_of_terms = terms.data() + terms.size();
  for (int64_t item = begin; item < end;) {
    const Offsets<4> run = lines.offsets(item / tiles / places * width);
    const T* const upstream = static_cast<const T*>(problem.upstream) + run[kResult];
    int64_t place = item / tiles % places;
    const Term* first = std::partition_point(terms.data(), end_of_terms,
                                             [&](const Term& term) { return term.place < place; });
    for (int64_t column = item % tiles * kColumns; place < places && item < end; ++place) {
      const Term* last = first;
      for (; last < end_of_terms && last->place == place; ++last) {
        if (tiles == 1 && last - first < kMostTermsInRegisters && end_of_terms - last > ahead) {
          Columns<T>{upstream, stride, width}.ask_for(last[ahead]);
        }
      }
      const OutStrip grad{problem.grad, problem.dtype, run[kTable] + axis.offset_of(place),
                          lines.inner_stride(kTable)};
      for (; column < width && item < end; column += kColumns, ++item) {
        const int64_t count = std::min(kColumns, width - column);
        const OutStrip to = grad.from(column);
        if (first == last && to.stride == 1 && count * int64_t{sizeof(T)} > 2 * kCacheLine) {
          clear_bytes(reinterpret_cast<char*>(to.as<T>()), count * sizeof(T), stream);
        } else {
          Columns<T>{upstream + column * stride, stride, count}.sum_into(first, last, to, stream);
        }
      }
      first = last;
      column = 0;
    }
  }
  if (stream) hwy::FlushStream();
}

}  // namespace

// Items are numbered by run of lines, then place, then tile of columns.
void sum_rows(const LookupBackwardProblem& problem, std::span<const Term> terms, int64_t begin,
              int64_t end) {
  visit_float(problem.dtype,
              [&](auto type) HWY_ATTR { sum_rows_of<decltype(type)>(problem, terms, begin, end); });
}

void narrow_sums(const float* sums, int64_t count, void* grad, DType dtype, int64_t stride) {
  store_block(sums, count, {grad, dtype, 0, stride});
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {
namespace {

using Problem = LookupBackwardProblem;

// Narrower rows are quicker to add where they fall than to sort.
constexpr int64_t kNarrowestSortedRow = 8;
// Neighbouring columns that are walked together, so that each cache line is visited once.
constexpr int64_t kColumnsInTile = 32;
// Short lines are walked together too, as many as have this many places and terms.
constexpr int64_t kTileElements = 2048;
constexpr int kDigitBits = 11;
// For the executor: a single term, and a row beside its elements.
constexpr int64_t kTermCost = 4;
constexpr int64_t kRowCost = 64;

__attribute__((noinline, cold)) void refuse(const IdAxis& axis, int64_t position, int64_t id) {
  axis.report(position, id);
}

// Calls `visit(line, place, upstream offset)` for the terms of `count` neighbouring lines, each
// line's in the list's order, leaving out bad ids and padding.
template <class Id, class Visitor>
__attribute__((noinline, flatten)) void for_each_term(const Problem& problem, Offsets<4> first,
                                                      int64_t count, Visitor visit) {
  const Layout<4>& lines = problem.lines;
  const auto* const ids = static_cast<const Id*>(problem.axis.ids);
  const int64_t size = problem.axis.size();
  const int64_t wrap = problem.axis.wrap;
  const int64_t padding = problem.padding;
  const auto across = bits_as<Offsets<4>>(lines.strides[lines.rank - 1]);
  for_each_rectangle(problem.list, 0, problem.list.count, [&](const Rectangle<4> list) {
    for (int64_t row = 0; row < list.rows; ++row) {
      const auto offset = [&](int operand, int64_t i, int64_t line) {
        return first[operand] + list.offset(operand, row, i) + line * across[operand];
      };
      // Visits the term for lines [line, end), which share its id.
      const auto take = [&](int64_t i, int64_t line, int64_t end) {
        const auto id = static_cast<int64_t>(ids[offset(kIds, i, line)]);
        const int64_t place = IdAxis::place_of(id, size, wrap);
        if (place < 0) {
          refuse(problem.axis, offset(kPosition, i, line), id);
        } else if (place != padding) {
          for (; line < end; ++line) visit(line, place, offset(kResult, i, line));
        }
      };
      if (count == 1) {
        for (int64_t i = 0; i < list.length; ++i) take(i, 0, 1);
      } else if (across[kIds] == 0) {
        for (int64_t i = 0; i < list.length; ++i) take(i, 0, count);
      } else {
        for (int64_t i = 0; i < list.length; ++i) {
          for (int64_t line = 0; line < count; ++line) take(i, line, line + 1);
        }
      }
    }
  });
}

template <class Visitor>
void for_each_term(const Problem& problem, const Offsets<4>& first, int64_t count, Visitor visit) {
  visit_integer(problem.axis.dtype,
                [&](auto type) { for_each_term<decltype(type)>(problem, first, count, visit); });
}

// A radix sort, which keeps the terms of one place in the list's order.
std::span<const Term> sorted_terms(Workspace& workspace, const Problem& problem) {
  Term* terms = workspace.take<Term>(problem.list.count);
  size_t count = 0;
  for_each_term(problem, {}, 1, [&](int64_t /*line*/, int64_t place, int64_t offset) {
    terms[count++] = {place, offset};
  });
  const auto by_place = [](const Term& a, const Term& b) { return a.place < b.place; };
  if (std::is_sorted(terms, terms + count, by_place)) return {terms, count};
  Term* spare = workspace.take<Term>(problem.list.count);
  for (int shift = 0; shift < 64 && (problem.axis.size() - 1) >> shift != 0; shift += kDigitBits) {
    int64_t next[1 << kDigitBits] = {};
    const auto digit = [&](const Term& term) {
      return term.place >> shift & (std::ssize(next) - 1);
    };
    for (size_t i = 0; i < count; ++i) ++next[digit(terms[i])];
    std::exclusive_scan(std::begin(next), std::end(next), next, int64_t{0});
    for (size_t i = 0; i < count; ++i) spare[next[digit(terms[i])]++] = terms[i];
    std::swap(terms, spare);
  }
  return {terms, count};
}

void sum_sorted_rows(Runtime& runtime, const Problem& problem) {
  const std::span<const Term> terms = sorted_terms(runtime.workspace, problem);
  const int64_t width = problem.lines.inner_size();
  const int64_t places = problem.axis.size();
  const int64_t items = problem.lines.count / width * places * ceil_div(width, kColumns);
  const int64_t cost = (std::min(width, kColumns) + kRowCost) * (1 + problem.list.count / places);
  const auto sum = LK_SIMD_KERNEL(runtime.simd_target, sum_rows);
  runtime.executor.for_each(
      items, cost, [&](int64_t begin, int64_t end, int) { sum(problem, terms, begin, end); });
}

// Whether neighbouring lines lie closer together in the gradient than neighbouring places.
bool lines_are_columns(const Problem& problem) {
  return problem.axis.size() == 1 || std::abs(problem.lines.inner_stride(kTable)) <
                                         std::abs(problem.axis.places.inner_stride(0));
}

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
    const bool covers = problem.lines.count * places_ == problem.whole_grad.count;
    writes_whole_ = covers && problem.lines.count > 1 && (place_step_ != 0 || places_ == 1) &&
                    (kIsHalf ? places_ <= kPlacesPerTerm * problem.list.count : is_packed_);
  }

  int64_t tile() const { return tile_; }
  // Whether `add` writes every element, while it is in the cache. If not, they must be cleared.
  bool writes_whole() const { return writes_whole_; }
  // Half-precision sums are kept in float.
  int64_t sums_size() const { return kIsHalf ? places_ * tile_ : 0; }

  void add(const Offsets<4>& first, int64_t count, float* sums) const {
    const auto* const upstream = static_cast<const T*>(problem_.upstream);
    T* const origin = static_cast<T*>(problem_.grad) + first[kTable];
    const auto grad = [origin, line_step = line_step_, place_step = place_step_,
                       &places = problem_.axis.places](int64_t line, int64_t place) -> T& {
      return origin[line * line_step +
                    (place_step != 0 ? place * place_step : places.offsets(place)[0])];
    };
    const auto sum = [sums, places = places_](int64_t line, int64_t place) -> float& {
      return sums[line * places + place];
    };
    const auto visit = [&](auto visitor) { for_each_term(problem_, first, count, visitor); };
    if constexpr (!kIsHalf) {
      if (writes_whole_) std::memset(origin, 0, count * places_ * sizeof(T));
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

 private:
  static constexpr bool kIsHalf = !std::is_floating_point_v<T>;
  // A loop across fewer lines would cost more than one along each.
  static constexpr int64_t kFewestLines = 8;
  // Up to here, rounding every sum on vectors costs less than finding those that occur.
  static constexpr int64_t kPlacesPerTerm = 16;

  const Problem& problem_;
  int64_t places_;
  int64_t line_step_;
  int64_t place_step_;  // 0 if the places have several axes.
  int64_t tile_;
  bool is_packed_;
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
    for (int64_t line = begin * tile; line < end * tile; line += tile) {
      lines.for_each_run(line, std::min(line + tile, lines.count),
                         [&](int64_t /*at*/, int64_t count, Offsets<4> first) {
                           adder.add(first, count, sums + worker * adder.sums_size());
                         });
    }
  });
}

}  // namespace

void lookup_backward(Runtime& runtime, const LookupBackwardProblem& problem) {
  if (problem.shares_ids && problem.lines.inner_size() >= kNarrowestSortedRow &&
      lines_are_columns(problem)) {
    return sum_sorted_rows(runtime, problem);
  }
  visit_float(problem.dtype, [&](auto type) { add_in_place<decltype(type)>(runtime, problem); });
}

}  // namespace logitkit::cpu
#endif
