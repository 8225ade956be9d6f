// Each element is copied in the loop that checks its id. The loops only return whether every id was
// valid, and a second pass reports the bad ones, so that the hot loops contain no call.
#include "backends/cpu/lookup/elements.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/element_size.h"
#include "backends/cpu/lookup/id_reader.h"
#include "backends/cpu/walk.h"

namespace logitkit::cpu {
namespace {

// The executor's cost of one lookup, in units of one element that is copied sequentially.
constexpr int64_t kItemCost = 4;
// If the last axes have fewer elements than this, the axis before them becomes the inner loop.
constexpr int64_t kShortestRun = 8;
// That loop is cut into pieces of this length, which stay in the L1 cache across the short axes.
constexpr int64_t kStepsAtOnce = 128;
constexpr int64_t kLineBytes = 64;
// The hardware prefetcher copes with shorter lines of the table.
constexpr int64_t kShortestFetchedLine = 1024;
// The number of lookups between two bursts of prefetches.
constexpr int64_t kFetchedIds = 32;

// For contiguous ids and results. Returns false at the first id outside [0, size).
template <int64_t kBytes, class Ids>
__attribute__((noinline)) bool copy_dense(const LookupProblem& problem, const Ids ids,
                                          const Rectangle<4>& items) {
  const auto size = static_cast<uint64_t>(problem.axis.size());
  const int64_t length = items.length;
  const int64_t place_step = problem.axis.places.inner_stride(0);
  for (int64_t row = 0; row < items.rows; ++row) {
    const int64_t first_id = items.offset(kIds, row, 0);
    const char* const line = problem.table + items.offset(kTable, row, 0);
    char* const out = problem.out + items.offset(kResult, row, 0);
#pragma GCC unroll 4
    for (int64_t i = 0; i < length; ++i) {
      const auto place = static_cast<uint64_t>(ids[first_id + i]);
      if (place >= size) return false;
      std::memcpy(out + i * kBytes, line + static_cast<int64_t>(place) * place_step, kBytes);
    }
  }
  return true;
}

// For ids that touch most of a long line of the table, where each random access would miss the
// cache. It prefetches the next line sequentially, `pace` bytes for each id.
template <int64_t kBytes, class Ids>
bool copy_dense_and_fetch(const LookupProblem& problem, const Ids ids, const Rectangle<4>& items,
                          int64_t pace) {
  Rectangle<4> piece = items;
  piece.rows = 1;
  for (int64_t row = 0; row < items.rows; ++row) {
    // As an integer, since the line after the last lies outside the table.
    const uintptr_t next =
        reinterpret_cast<uintptr_t>(problem.table.address()) + items.offset(kTable, row + 1, 0);
    for (int64_t i = 0; i < items.length; i += kFetchedIds) {
      for (int64_t byte = i * pace; byte < (i + kFetchedIds) * pace; byte += kLineBytes) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        __builtin_prefetch(reinterpret_cast<const void*>(next + byte));
      }
      piece.first = items.offsets(row, i);
      piece.length = std::min(kFetchedIds, items.length - i);
      if (!copy_dense<kBytes>(problem, ids, piece)) return false;
    }
  }
  return true;
}

// For any strides and for ids that wrap. It skips bad ids, and returns false if there were any.
template <int64_t kBytes, class Ids>
__attribute__((noinline)) bool copy_strided(const LookupProblem& problem, const Ids ids,
                                            const Rectangle<4>& items) {
  const int64_t size = problem.axis.size();
  const int64_t wrap = problem.axis.wrap;
  const int64_t place_step = problem.axis.places.inner_stride(0);
  const char* const table = problem.table;
  char* const out = problem.out;
  const Offsets<4> step = items.along;
  const int64_t length = items.length;
  bool all_good = true;
  for (int64_t row = 0; row < items.rows; ++row) {
    const Offsets<4> at = items.offsets(row, 0);
    const auto copy = [&](int64_t i, int64_t place) {
      std::memcpy(out + (at[kResult] + i * step[kResult]),
                  table + (at[kTable] + i * step[kTable] + place * place_step), kBytes);
    };
    if (step[kIds] == 0) {
      const int64_t place = place_of(ids[at[kIds]], size, wrap);
      all_good = all_good && place >= 0;
      if (place < 0) continue;
#pragma GCC unroll 4
      for (int64_t i = 0; i < length; ++i) copy(i, place);
      continue;
    }
    for (int64_t i = 0; i < length; ++i) {
      const int64_t place = place_of(ids[at[kIds] + i * step[kIds]], size, wrap);
      if (__builtin_expect(place >= 0, 1)) {
        copy(i, place);
      } else {
        all_good = false;
      }
    }
  }
  return all_good;
}

void refuse_bad_ids(const LookupProblem& problem, const Rectangle<4>& items) {
  const IdAxis& axis = problem.axis;
  for (int64_t row = 0; row < items.rows; ++row) {
    for (int64_t i = 0; i < items.length; ++i) {
      const Offsets<4> at = items.offsets(row, i);
      const int64_t id = load_integer(axis.ids, axis.dtype, at[kIds]);
      if (place_of(axis, id) >= 0) continue;
      refuse_item(problem, at[kPosition], id, problem.out + at[kResult], problem.item_bytes);
    }
  }
}

void copy_rectangle(const LookupProblem& problem, const Rectangle<4>& items) {
  const IdAxis& axis = problem.axis;
  visit_ids(axis.ids, axis.dtype, [&](auto ids) {
    visit_element_size(problem.item_bytes, [&](auto bytes) {
      constexpr int64_t kBytes = decltype(bytes)::value;
      if (items.along[kTable] == 0 && items.along[kIds] == 1 && items.along[kResult] == kBytes) {
        const int64_t line_bytes = axis.size() * axis.places.inner_stride(0);
        const int64_t pace = ceil_div(line_bytes, problem.items.inner_size());
        const bool fetches =
            problem.items.rank > 1 && pace <= kLineBytes && line_bytes >= kShortestFetchedLine;
        if (fetches ? copy_dense_and_fetch<kBytes>(problem, ids, items, pace)
                    : copy_dense<kBytes>(problem, ids, items)) {
          return;
        }
      }
      if (!copy_strided<kBytes>(problem, ids, items)) refuse_bad_ids(problem, items);
    });
  });
}

// Removes the last axes from `items` while they hold fewer than kShortestRun elements in all, and
// returns those axes.
Layout<4> take_short_axes(Layout<4>& items) {
  Layout<4> taken{.rank = 1, .count = 1, .shape = {1}};
  int first = items.rank;
  while (first > 1 && taken.count * items.shape[first - 1] < kShortestRun) {
    taken.count *= items.shape[--first];
  }
  for (int axis = first; axis < items.rank; ++axis, ++taken.rank) {
    taken.shape[taken.rank] = items.shape[axis];
    std::copy_n(items.strides[axis], 4, taken.strides[taken.rank]);
  }
  items.rank = first;
  items.count /= taken.count;
  return taken;
}

// Copies every element of `steps` x `short_axes`, with `steps` as the inner loop.
void copy_across(const LookupProblem& problem, const Rectangle<4>& steps,
                 const Layout<4>& short_axes) {
  Offsets<4> within[kShortestRun];
  for (int64_t i = 0; i < short_axes.count; ++i) within[i] = short_axes.offsets(i);
  const int64_t rows_at_once = ceil_div(kStepsAtOnce, steps.length);
  Rectangle<4> piece = steps;
  for (int64_t row = 0; row < steps.rows; row += rows_at_once) {
    piece.rows = std::min(rows_at_once, steps.rows - row);
    for (int64_t step = 0; step < steps.length; step += kStepsAtOnce) {
      piece.length = std::min(kStepsAtOnce, steps.length - step);
      for (int64_t i = 0; i < short_axes.count; ++i) {
        piece.first = steps.offsets(row, step);
        for (int operand = 0; operand < 4; ++operand) piece.first.of[operand] += within[i][operand];
        copy_rectangle(problem, piece);
      }
    }
  }
}

}  // namespace

void refuse_item(const LookupProblem& problem, int64_t position, int64_t id, char* to,
                 int64_t bytes) {
  report_id(problem.axis, position, id);
  if (bytes > 0) std::memset(to, problem.filler, bytes);
}

void look_up_elements(Runtime& runtime, const LookupProblem& problem) {
  Layout<4> steps = problem.items;
  const Layout<4> short_axes = take_short_axes(steps);
  runtime.executor.for_each(steps.count, kItemCost * short_axes.count,
                            [&](int64_t begin, int64_t end, int) {
                              for_each_rectangle(steps, begin, end, [&](const Rectangle<4>& items) {
                                if (short_axes.count == 1) return copy_rectangle(problem, items);
                                copy_across(problem, items, short_axes);
                              });
                            });
}

}  // namespace logitkit::cpu
