// Lookups on the CPU. Single elements move in the loop that checks their ids. For rows, a batch of
// ids is checked first, so that each row can be fetched while earlier ones are copied.
#include "cpu/lookup.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "cpu/dispatch.h"
#include "cpu/elements.h"
#include "cpu/walk.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/lookup.cpp"
#include <hwy/foreach_target.h>

#include "cpu/blocks-inl.h"

#ifndef LOGITKIT_CPU_LOOKUP_ONCE_
#define LOGITKIT_CPU_LOOKUP_ONCE_
namespace logitkit::cpu {
namespace {

__attribute__((noinline, cold)) void refuse(const LookupProblem& problem, int64_t position,
                                            int64_t id, char* to, int64_t bytes) {
  problem.axis.report(position, id);
  if (bytes > 0) std::memset(to, problem.filler, bytes);
}

}  // namespace
}  // namespace logitkit::cpu
#endif

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBatch = 256;
constexpr int64_t kMostRowsAhead = 16;

struct Move {
  const char* from;
  char* to;
};

template <bool kStream>
HWY_INLINE void copy_line(const char* from, char* to) {
#if HWY_TARGET == HWY_SCALAR
  std::memcpy(to, from, kCacheLine);
#else
  for (int64_t i = 0; i < kCacheLine; i += kLanes<uint8_t>) {
    put<kStream>(hn::LoadU(Tag<uint8_t>(), reinterpret_cast<const uint8_t*>(from + i)), to + i);
  }
#endif
}

// For at least one line's bytes. It asks for as many bytes at `later`.
template <bool kStream>
HWY_INLINE void copy_row(const Move move, int64_t bytes, const char* later) {
  const auto head = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(move.to) % kCacheLine);
  if (head > 0) std::memcpy(move.to, move.from, kStream ? head : kCacheLine);
  prefetch(later, 0);
  int64_t done = head;
  for (; done + kCacheLine <= bytes; done += kCacheLine) {
    prefetch(later, done + kCacheLine);
    copy_line<kStream>(move.from + done, move.to + done);
  }
  if (done == bytes) return;
  prefetch(later, bytes - 1);
  // Ordinary stores must stay out of the lines that were streamed.
  if constexpr (!kStream) done = bytes - kCacheLine;
  std::memcpy(move.to + done, move.from + done, kStream ? bytes - done : kCacheLine);
}

// Rows of kPiece to 2 * kPiece bytes, as two moves that may overlap.
template <int64_t kPiece>
HWY_NOINLINE void copy_short_rows(const Move* moves, int64_t count, int64_t bytes) {
  const auto copy_piece = [](const char* from, char* to) HWY_ATTR {
    if constexpr (kPiece == kCacheLine) return copy_line<false>(from, to);
    std::memcpy(to, from, kPiece);
  };
  for (int64_t i = 0; i < count; ++i) {
    const Move move = moves[i];
    prefetch(moves[i + kMostRowsAhead].from, 0);
    if constexpr (kPiece >= kCacheLine / 2) prefetch(moves[i + kMostRowsAhead].from, bytes - 1);
    copy_piece(move.from, move.to);
    copy_piece(move.from + (bytes - kPiece), move.to + (bytes - kPiece));
  }
}

template <bool kStream>
HWY_NOINLINE void copy_long_rows(const Move* moves, int64_t count, int64_t bytes) {
  const int64_t ahead = std::min(ceil_div(kPrefetchBytes, bytes), kMostRowsAhead);
  for (int64_t i = 0; i < count; ++i) {
    // A very long row is its own best guess at what is read next.
    const bool very_long = bytes > 4 * kPrefetchBytes;
    copy_row<kStream>(moves[i], bytes,
                      very_long ? moves[i].from + kPrefetchBytes : moves[i + ahead].from);
  }
}

// `moves` has room for kMostRowsAhead more.
void copy_batch(Move* moves, int64_t count, int64_t bytes, bool stream) {
  if (count == 0 || bytes == 0) return;
  std::fill_n(moves + count, kMostRowsAhead, moves[count - 1]);
  if (stream) return copy_long_rows<true>(moves, count, bytes);
  if (bytes > 2 * kCacheLine) return copy_long_rows<false>(moves, count, bytes);
  if (bytes > 64) return copy_short_rows<64>(moves, count, bytes);
  if (bytes > 32) return copy_short_rows<32>(moves, count, bytes);
  if (bytes > 16) return copy_short_rows<16>(moves, count, bytes);
  if (bytes > 8) return copy_short_rows<8>(moves, count, bytes);
  if (bytes > 4) return copy_short_rows<4>(moves, count, bytes);
  if (bytes > 1) return copy_short_rows<2>(moves, count, bytes);
  copy_short_rows<1>(moves, count, bytes);
}

// The same bytes of each item, and a batch of them whose ids have been checked.
class RowCopier {
 public:
  RowCopier(const LookupProblem& problem, int64_t first_byte, int64_t bytes)
      : problem_(problem),
        first_byte_(first_byte),
        bytes_(bytes),
        stream_(bytes >= kShortestStreamedBytes &&
                problem.items.count * problem.item_bytes >= kSmallestStreamedOutput) {}

  template <class Id>
  HWY_NOINLINE void add(const Rectangle<4> items) {
    const IdAxis axis = problem_.axis;
    const auto* const ids = static_cast<const Id*>(axis.ids);
    const char* const table = problem_.table;
    char* const out = problem_.out;
    const int64_t first_byte = first_byte_;
    int64_t count = count_;
    for (int64_t row = 0; row < items.rows; ++row) {
      for (int64_t i = 0; i < items.length; ++i) {
        const auto id = static_cast<int64_t>(ids[items.offset(kIds, row, i)]);
        const int64_t place = axis.place_of(id);
        char* const to = out + (items.offset(kResult, row, i) + first_byte);
        if (HWY_UNLIKELY(place < 0)) {
          refuse(problem_, items.offset(kPosition, row, i), id, to, bytes_);
          continue;
        }
        const int64_t from = items.offset(kTable, row, i) + axis.offset_of(place) + first_byte;
        moves_[count++] = {table + from, to};
        if (count == kBatch) copy_batch(moves_, std::exchange(count, 0), bytes_, stream_);
      }
    }
    count_ = count;
  }

  void finish() {
    copy_batch(moves_, count_, bytes_, stream_);
    if (stream_) hwy::FlushStream();
  }

 private:
  const LookupProblem& problem_;
  int64_t first_byte_;
  int64_t bytes_;
  bool stream_;
  int64_t count_ = 0;
  Move moves_[kBatch + kMostRowsAhead];
};

}  // namespace

// Bytes [first_byte, first_byte + bytes) of items [begin, end).
void copy_rows(const LookupProblem& problem, int64_t begin, int64_t end, int64_t first_byte,
               int64_t bytes) {
  RowCopier copier(problem, first_byte, bytes);
  for_each_rectangle(problem.items, begin, end, [&](const Rectangle<4>& items) HWY_ATTR {
    visit_integer(problem.axis.dtype,
                  [&](auto type) HWY_ATTR { copier.add<decltype(type)>(items); });
  });
  copier.finish();
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {
namespace {

using HWY_NAMESPACE::prefetch;

// Longer rows are cut, so that threads can share a few of them.
constexpr int64_t kLongestPiece = int64_t{1} << 18;
// What finding an item costs beside its bytes, counted in elements.
constexpr int64_t kItemCost = 4;
constexpr int64_t kRowCost = 16;
// One id for each cache line.
constexpr int64_t kDensePace = 64;
// The processor fetches shorter lines by itself.
constexpr int64_t kShortestFetchedLine = 1024;
// Ids that are served between two bursts of prefetches.
constexpr int64_t kFetchedIds = 32;

// Runs shorter than this are walked down the rows, so that the inner loop is long.
constexpr int64_t kShortestRun = 8;
// As many rows as stay in the L1 cache meanwhile.
constexpr int64_t kRowsAtOnce = 128;

// `count` elements, from `at` on and `step` apart. With kDense the ids, the line of the table and
// the results are each dense, and ids do not wrap. The arguments are copies, since a store of bytes
// might change any memory.
template <class Id, int64_t kBytes, bool kDense>
HWY_INLINE void copy_run(const LookupProblem& problem, int64_t count, const Offsets<4> at,
                         const Offsets<4> step, int64_t size, int64_t wrap, int64_t place_step) {
  const Id* const ids = static_cast<const Id*>(problem.axis.ids) + at[kIds];
  const char* const table = problem.table;
  char* const out = problem.out + at[kResult];
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    const auto id = static_cast<int64_t>(ids[i * (kDense ? 1 : step[kIds])]);
    const int64_t place = kDense ? id : id + (id < 0 ? wrap : 0);
    char* const to = out + i * (kDense ? kBytes : step[kResult]);
    if (HWY_LIKELY(static_cast<uint64_t>(place) < static_cast<uint64_t>(size))) {
      const int64_t offset = kDense ? place * kBytes : i * step[kTable] + place * place_step;
      std::memcpy(to, table + (at[kTable] + offset), kBytes);
    } else {
      refuse(problem, at[kPosition] + i * step[kPosition], id, to, kBytes);
    }
  }
}

template <class Id, int64_t kBytes>
void copy_elements(const LookupProblem& problem, const Rectangle<4>& given) {
  const Rectangle<4> items = given;
  const int64_t size = problem.axis.size();
  const int64_t wrap = problem.axis.wrap;
  const int64_t place_step = problem.axis.places.inner_stride(0);
  const bool reads_lines = items.along[kTable] == 0 && place_step == kBytes;
  if constexpr (std::is_same_v<Id, int64_t> || std::is_same_v<Id, int32_t>) {
    if (reads_lines && wrap == 0 && items.along[kIds] == 1 && items.along[kResult] == kBytes &&
        items.length >= kShortestRun) {
      // Where the ids touch most of a long line, the next line is asked for in order meanwhile.
      // Otherwise every first touch would wait for memory.
      const int64_t pace = ceil_div(size * kBytes, problem.items.inner_size());
      const bool fetches =
          problem.items.rank > 1 && pace <= kDensePace && size * kBytes >= kShortestFetchedLine;
      const int64_t piece = fetches ? kFetchedIds : items.length;
      for (int64_t row = 0; row < items.rows; ++row) {
        for (int64_t i = 0; i < items.length; i += piece) {
          for (int64_t byte = 0; fetches && byte < piece * pace; byte += kDensePace) {
            prefetch(problem.table, items.offset(kTable, row + 1, 0) + i * pace + byte);
          }
          copy_run<Id, kBytes, true>(problem, std::min(piece, items.length - i),
                                     items.offsets(row, i), items.along, size, 0, kBytes);
        }
      }
      return;
    }
  }
  const bool walks_down = items.length < kShortestRun && items.rows > items.length;
  const int64_t rows_at_once = walks_down ? kRowsAtOnce : 1;
  for (int64_t row = 0; row < items.rows; row += rows_at_once) {
    for (int64_t i = 0; i < (walks_down ? items.length : 1); ++i) {
      copy_run<Id, kBytes, false>(
          problem, walks_down ? std::min(kRowsAtOnce, items.rows - row) : items.length,
          items.offsets(row, i), walks_down ? items.down : items.along, size, wrap, place_step);
    }
  }
}

void look_up_elements(Runtime& runtime, const LookupProblem& problem) {
  void (*copy)(const LookupProblem&, const Rectangle<4>&) = nullptr;
  visit_integer(problem.axis.dtype, [&](auto type) {
    visit_element_size(problem.item_bytes, [&](auto size) {
      copy = copy_elements<decltype(type), decltype(size)::value>;
    });
  });
  runtime.executor.for_each(problem.items.count, kItemCost, [&](int64_t begin, int64_t end, int) {
    for_each_rectangle(problem.items, begin, end,
                       [&](const Rectangle<4>& items) { copy(problem, items); });
  });
}

}  // namespace

void lookup(Runtime& runtime, const LookupProblem& problem) {
  const int64_t bytes = problem.item_bytes;
  if (is_element_size(bytes) && problem.axis.places.rank == 1) {
    return look_up_elements(runtime, problem);
  }
  const auto copy = LK_SIMD_KERNEL(runtime.simd_target, copy_rows);
  const int64_t count = problem.items.count;
  const int64_t cost = kRowCost + std::min(bytes, kLongestPiece) / 4;
  if (bytes <= kLongestPiece) {
    // Rows cost the same, so each thread takes one even share and writes it in order.
    const int64_t share = ceil_div(count, runtime.executor.workers(count, cost));
    return runtime.executor.for_each(
        ceil_div(count, share), share * cost, [&](int64_t begin, int64_t end, int) {
          copy(problem, begin * share, std::min(count, end * share), 0, bytes);
        });
  }
  const int64_t pieces = ceil_div(bytes, kLongestPiece);
  runtime.executor.for_each(count * pieces, cost, [&](int64_t begin, int64_t end, int) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t item = piece / pieces;
      const int64_t first = piece % pieces * kLongestPiece;
      copy(problem, item, item + 1, first, std::min(kLongestPiece, bytes - first));
    }
  });
}

}  // namespace logitkit::cpu
#endif
