// The gradient of a lookup on the CPU. Each element of it is summed by one thread, in an order that
// only the ids decide. Rows are summed after sorting the ids, so that each is written once. Single
// elements are added where they fall.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <span>
#include <utility>

#include "cpu/dispatch.h"
#include "cpu/lookup.h"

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

template <class Real>
void add_to(Real* HWY_RESTRICT sums, const Real* HWY_RESTRICT terms, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes<Real> <= count; i += kLanes<Real>)
    store(load(sums + i) + load(terms + i), sums + i);
  for (; i < count; ++i) sums[i] += terms[i];
}

// Some columns of upstream.
template <class Real>
struct Columns {
  InStrip upstream;
  int64_t count;
  const Term* end_of_terms;

  // Adds [term, end) to `sums`: whole groups of this level, then the rest.
  template <int kLevel>
  void add(const Term* term, const Term* end, Real* sums) const {
    constexpr int64_t kTerms = terms_at_level(kLevel);
    alignas(kCacheLine) Real part[kColumns];
    for (; end - term >= kTerms; term += kTerms) {
      if constexpr (kLevel == 0) {
        if (term + 1 < end_of_terms) ask_for(term[1]);
        InStrip row = upstream;
        row.offset += term->offset;
        add_to(sums, load_block(row, count, part), count);
      } else {
        std::fill_n(part, count, Real{0});
        add<kLevel - 1>(term, term + kTerms, part);
        add_to(sums, part, count);
      }
    }
    if constexpr (kLevel > 0) add<kLevel - 1>(term, end, sums);
  }

  void ask_for(const Term& term) const {
    if (upstream.stride != 1) return;
    const int64_t size = dtype_size(upstream.dtype);
    for (int64_t byte = 0; byte < count * size; byte += kCacheLine) {
      prefetch(upstream.data, (upstream.offset + term.offset) * size + byte);
    }
  }
};

template <class Real>
void sum_rows_as(const LookupBackwardProblem& problem, std::span<const Term> terms, int64_t begin,
                 int64_t end) {
  const Layout<4>& lines = problem.lines;
  const int64_t width = lines.inner_size();
  const int64_t tiles = ceil_div(width, kColumns);
  const int64_t places = problem.axis.size();
  const int64_t size = dtype_size(problem.dtype);
  const bool stream = problem.whole_grad.count * size >= kSmallestStreamedOutput;
  const Term* const end_of_terms = terms.data() + terms.size();
  alignas(kCacheLine) static constexpr Real kZeros[kColumns] = {};
  alignas(kCacheLine) Real sums[kColumns];
  for (int64_t item = begin; item < end;) {
    const Offsets<4> run = lines.offsets(item / tiles / places * width);
    int64_t place = item / tiles % places;
    const Term* first = std::partition_point(terms.data(), end_of_terms,
                                             [&](const Term& term) { return term.place < place; });
    for (int64_t column = item % tiles * kColumns; place < places && item < end; ++place) {
      const Term* last = first;
      while (last < end_of_terms && last->place == place) ++last;
      const InStrip upstream{problem.upstream, problem.dtype, run[kResult],
                             lines.inner_stride(kResult)};
      const OutStrip grad{problem.grad, problem.dtype, run[kTable] + problem.axis.offset_of(place),
                          lines.inner_stride(kTable)};
      for (; column < width && item < end; column += kColumns, ++item) {
        const Columns<Real> columns{upstream.from(column), std::min(kColumns, width - column),
                                    end_of_terms};
        if (first < last) {
          std::fill_n(sums, columns.count, Real{0});
          columns.template add<kGroupLevels>(first, last, sums);
        }
        store_block(first < last ? sums : kZeros, columns.count, grad.from(column), stream);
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
  problem.dtype == DType::kFloat64 ? sum_rows_as<double>(problem, terms, begin, end)
                                   : sum_rows_as<float>(problem, terms, begin, end);
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {
namespace {

using Problem = LookupBackwardProblem;

// Narrower rows are quicker to add where they fall than to sort.
constexpr int64_t kNarrowestSortedRow = 16;
// Neighbouring lines that are walked together, so that each cache line is visited once.
constexpr int64_t kLinesInTile = 32;
constexpr int kDigitBits = 11;
constexpr int64_t kTermCost = 4;

__attribute__((noinline, cold)) void refuse(const IdAxis& axis, int64_t position, int64_t id) {
  axis.report(position, id);
}

// Calls `visit(line, place, upstream offset)` for the terms of `count` neighbouring lines, in the
// list's order, leaving out bad ids and padding.
template <class Id, class Visitor>
__attribute__((noinline, flatten)) void for_each_term(const Problem& problem, Offsets<4> first,
                                                      int64_t count, Visitor visit) {
  const Layout<4>& list = problem.list;
  const Layout<4>& lines = problem.lines;
  const auto* const ids = static_cast<const Id*>(problem.axis.ids);
  const int64_t size = problem.axis.size();
  const int64_t wrap = problem.axis.wrap;
  const int64_t padding = problem.padding;
  const auto along = bits_as<Offsets<4>>(list.strides[list.rank - 1]);
  const auto across = bits_as<Offsets<4>>(lines.strides[lines.rank - 1]);
  list.for_each_run(0, list.count, [&](int64_t /*at*/, int64_t length, Offsets<4> run) {
    const auto take = [&](int64_t i, int64_t line) {
      const auto offset = [&](int operand) {
        return first[operand] + run[operand] + i * along[operand] + line * across[operand];
      };
      const auto id = static_cast<int64_t>(ids[offset(kIds)]);
      const int64_t place = IdAxis::place_of(id, size, wrap);
      if (place < 0) {
        refuse(problem.axis, offset(kPosition), id);
      } else if (place != padding) {
        visit(line, place, offset(kResult));
      }
    };
    if (count == 1) {
      for (int64_t i = 0; i < length; ++i) take(i, 0);
      return;
    }
    for (int64_t i = 0; i < length; ++i) {
      for (int64_t line = 0; line < count; ++line) take(i, line);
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
  const int64_t cost = std::min(width, kColumns) * (1 + problem.list.count / places);
  const auto sum = LK_SIMD_KERNEL(runtime.simd_target, sum_rows);
  runtime.executor.for_each(
      items, cost, [&](int64_t begin, int64_t end, int) { sum(problem, terms, begin, end); });
}

template <class T>
void clear_grad(Runtime& runtime, const Problem& problem) {
  const Layout<1>& whole = problem.whole_grad;
  const int64_t stride = whole.inner_stride(0);
  runtime.executor.for_each(whole.count, 1, [&](int64_t begin, int64_t end, int) {
    whole.for_each_run(begin, end, [&](int64_t /*at*/, int64_t length, Offsets<1> run) {
      T* grad = static_cast<T*>(problem.grad) + run[0];
      if (stride == 1) {
        std::memset(grad, 0, length * sizeof(T));
      } else {
        for (int64_t i = 0; i < length; ++i) grad[i * stride] = T{};
      }
    });
  });
}

// Half-precision sums are kept in `sums`, which has `tile` numbers for each place. Only the places
// that occur are touched.
template <class T>
void add_tile(const Problem& problem, const Offsets<4>& first, int64_t count, int64_t tile,
              float* sums) {
  const auto* const upstream = static_cast<const T*>(problem.upstream);
  T* const origin = static_cast<T*>(problem.grad) + first[kTable];
  const int64_t line_step = problem.lines.inner_stride(kTable);
  // A copy, which the loops can keep in registers.
  const Layout<1>& places = problem.axis.places;
  const int64_t place_step = places.rank == 1 ? places.inner_stride(0) : 0;
  const auto grad = [=, &places](int64_t line, int64_t place) -> T& {
    return origin[line * line_step +
                  (place_step != 0 ? place * place_step : places.offsets(place)[0])];
  };
  if constexpr (std::is_floating_point_v<T>) {
    for_each_term(problem, first, count, [=](int64_t line, int64_t place, int64_t offset) {
      grad(line, place) += upstream[offset];
    });
  } else {
    // The cleared gradient marks the sums that have begun, until the second pass overwrites it.
    for_each_term(problem, first, count, [=](int64_t line, int64_t place, int64_t offset) {
      float& sum = sums[place * tile + line];
      sum = (std::exchange(grad(line, place).bits, 1) == 0 ? 0 : sum) + widen(upstream[offset]);
    });
    for_each_term(problem, first, count, [=](int64_t line, int64_t place, int64_t /*offset*/) {
      grad(line, place) = narrow<T>(sums[place * tile + line]);
    });
  }
}

// Whether neighbouring lines lie closer together in the gradient than neighbouring places.
bool lines_are_columns(const Problem& problem) {
  return problem.axis.size() == 1 || std::abs(problem.lines.inner_stride(kTable)) <
                                         std::abs(problem.axis.places.inner_stride(0));
}

template <class T>
void add_in_place(Runtime& runtime, const Problem& problem) {
  const Layout<4>& lines = problem.lines;
  const Layout<1>& places = problem.axis.places;
  if (lines.count == 0 || problem.list.count == 0) return clear_grad<T>(runtime, problem);
  const int64_t tile = lines_are_columns(problem) ? std::min(kLinesInTile, lines.inner_size()) : 1;
  // A dense line that is cleared just before its terms arrive is still in the cache for them.
  const bool clears_lines = tile == 1 && places.rank == 1 && places.inner_stride(0) == 1 &&
                            lines.count > 1 &&
                            lines.count * places.count == problem.whole_grad.count;
  if (!clears_lines) clear_grad<T>(runtime, problem);
  const int64_t tiles = ceil_div(lines.count, tile);
  const int64_t cost = tile * problem.list.count * kTermCost + (clears_lines ? places.count : 0);
  const int64_t own_sums = std::is_floating_point_v<T> ? 0 : problem.axis.size() * tile;
  float* sums = runtime.workspace.take<float>(own_sums * runtime.executor.workers(tiles, cost));
  runtime.executor.for_each(tiles, cost, [&](int64_t begin, int64_t end, int worker) {
    for (int64_t line = begin * tile; line < end * tile; line += tile) {
      lines.for_each_run(line, std::min(line + tile, lines.count),
                         [&](int64_t /*at*/, int64_t count, Offsets<4> first) {
                           if (clears_lines)
                             std::memset(static_cast<T*>(problem.grad) + first[kTable], 0,
                                         places.count * sizeof(T));
                           add_tile<T>(problem, first, count, tile, sums + worker * own_sums);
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
