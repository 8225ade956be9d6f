// The gradient of a lookup of whole rows on the CPU. The ids are sorted first, so that each row of
// the gradient is written once, by one thread, and is summed in an order that only the ids decide.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <span>
#include <utility>

#include "backends/cpu/lookup/elements.h"
#include "backends/cpu/lookup/terms.h"
#include "backends/cpu/simd/dispatch.h"
#include "backends/cpu/simd/float_mode.h"
#include "core/runtime.h"
#include "rules/lookup.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/lookup/rows_backward.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/blocks-inl.h"

#ifndef LOGITKIT_CPU_LOOKUP_BACKWARD_ONCE_
#define LOGITKIT_CPU_LOOKUP_BACKWARD_ONCE_
namespace logitkit::cpu {

struct Term {
  int64_t place;
  int64_t offset;  // Of the term's row in the upstream gradient.
};

// This many columns are summed at a time, so that the partial sums stay in the L1 cache.
inline constexpr int64_t kColumns = 1024;

}  // namespace logitkit::cpu
#endif

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

// Terms that are summed in registers are read side by side, and the hardware prefetcher follows
// only a few streams at once.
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
        put(splat(0U), to + done + i, true);
    }
  }
  if (done < bytes) std::memset(to + done, 0, bytes - done);
}

// A range of columns of the upstream gradient.
template <class T, class Real = RealOf<T>>
struct Columns {
  const T* upstream;
  int64_t stride;
  int64_t count;

  // Adds the terms [term, end) to `sums` as a tree, which bounds the rounding error: first the
  // whole groups of terms_at_level(kLevel) terms, then the remainder at the next lower level.
  template <int kLevel>
  void add(const Term* term, const Term* end, Real* sums) const {
    constexpr int64_t kTerms = terms_at_level(kLevel);
    alignas(kCacheLine) Real part[kColumns];
    for (; end - term >= kTerms; term += kTerms) {
      const Real* addend = part;
      if constexpr (kLevel == 0) {
        if (term + 1 < end) prefetch_term(term[1]);
        addend = load_block({upstream, dtype_of<T>(), term->offset, stride}, count, part);
      } else {
        std::fill_n(part, count, Real{0});
        add<kLevel - 1>(term, term + kTerms, part);
      }
      for (int64_t i = 0; i < count; ++i) sums[i] += addend[i];
    }
    if constexpr (kLevel > 0) add<kLevel - 1>(term, end, sums);
  }

  // Writes the sum of the terms. A few are summed in registers, in the order that `add` would use.
  HWY_INLINE void sum_into(const Term* first, const Term* end, const OutStrip& to,
                           bool stream) const {
    const bool is_dense = stride == 1 && to.stride == 1;
    if (end - first > kMostTermsInRegisters || (count >= kLanes<Real> && !is_dense)) {
      return sum_in_memory(first, end, to, stream);
    }
    T* const out = to.as<T>();
    if (count >= kLanes<Real>) {
      return write_elements(out, count, stream, [&](int64_t i) HWY_ATTR {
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

  HWY_INLINE void prefetch_term(const Term& term) const {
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
          Columns<T>{upstream, stride, width}.prefetch_term(last[ahead]);
        }
      }
      const OutStrip grad{problem.grad, problem.dtype, run[kTable] + place_offset(axis, place),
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

// A work item is one tile of columns of one row: its index is (outer axes, place, tile), row-major.
void sum_rows(const LookupBackwardProblem& problem, std::span<const Term> terms, int64_t begin,
              int64_t end) {
  const ExactArithmetic exact;
  visit_float(problem.dtype,
              [&](auto type) HWY_ATTR { sum_rows_of<decltype(type)>(problem, terms, begin, end); });
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {
namespace {

using Problem = LookupBackwardProblem;

// For narrower rows a direct scatter-add is faster than the sort.
constexpr int64_t kNarrowestSortedRow = 8;
constexpr int kDigitBits = 11;
// The fixed work of a row, for the executor, in units of one element.
constexpr int64_t kRowCost = 64;

// Sorts the terms by place with a radix sort. It is stable, so equal ids keep their order.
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

}  // namespace

void lookup_backward(Runtime& runtime, const LookupBackwardProblem& problem) {
  if (problem.shares_ids && problem.lines.inner_size() >= kNarrowestSortedRow &&
      lines_are_columns(problem)) {
    return sum_sorted_rows(runtime, problem);
  }
  add_elements(runtime, problem);
}

}  // namespace logitkit::cpu
#endif
