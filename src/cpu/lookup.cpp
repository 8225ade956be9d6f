// Lookups on the CPU. Single elements move in the loop that checks their ids. For rows, a batch of
// ids is checked first, so that each row can be fetched while earlier ones are copied.
#include "cpu/lookup.h"

#include <algorithm>
#include <cstring>

#include "cpu/dispatch.h"
#include "cpu/elements.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/lookup.cpp"
#include <hwy/foreach_target.h>

#include "cpu/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBatch = 256;
constexpr int64_t kMostRowsAhead = 16;

struct Move {
  const char* from;  // Null for a bad id.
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
HWY_INLINE void copy_row(const Move& move, int64_t bytes, const char* later) {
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

void copy_batch(const Move* moves, int64_t count, int64_t bytes, uint8_t filler, bool stream) {
  const int64_t ahead = std::min(ceil_div(kPrefetchBytes, bytes), kMostRowsAhead);
  for (int64_t i = 0; i < count; ++i) {
    const Move& move = moves[i];
    const char* later = moves[std::min(i + ahead, count - 1)].from;
    if (move.from == nullptr) {
      std::memset(move.to, filler, bytes);
    } else if (bytes < kCacheLine) {
      prefetch(later, 0);
      std::memcpy(move.to, move.from, bytes);
    } else {
      // A long row is its own best guess at what is read next.
      if (bytes > 4 * kPrefetchBytes) later = move.from + kPrefetchBytes;
      stream ? copy_row<true>(move, bytes, later) : copy_row<false>(move, bytes, later);
    }
  }
}

}  // namespace

// Bytes [first_byte, first_byte + bytes) of items [begin, end).
void copy_rows(const LookupProblem& problem, int64_t begin, int64_t end, int64_t first_byte,
               int64_t bytes) {
  const Layout<4>& items = problem.items;
  const IdAxis& axis = problem.axis;
  const bool stream = bytes >= kShortestStreamedBytes &&
                      items.count * problem.item_bytes >= kSmallestStreamedOutput;
  Move moves[kBatch];
  int64_t count = 0;
  items.for_each_run(begin, end, [&](int64_t /*at*/, int64_t length, Offsets<4> run) HWY_ATTR {
    for (int64_t i = 0; i < length; ++i) {
      const auto offset = [&](int operand) {
        return run[operand] + i * items.inner_stride(operand);
      };
      const int64_t id = load_integer(axis.ids, axis.dtype, offset(kIds));
      const int64_t place = axis.place_of(id);
      if (place < 0) axis.report(offset(kPosition), id);
      if (bytes == 0) continue;
      moves[count++] = {place < 0
                            ? nullptr
                            : problem.table + (offset(kTable) + axis.offset_of(place) + first_byte),
                        problem.out + (offset(kResult) + first_byte)};
      if (count == kBatch)
        copy_batch(moves, std::exchange(count, 0), bytes, problem.filler, stream);
    }
  });
  if (count > 0) copy_batch(moves, count, bytes, problem.filler, stream);
  if (stream) hwy::FlushStream();
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {
namespace {

// Longer rows are cut, so that threads can share a few of them.
constexpr int64_t kLongestPiece = int64_t{1} << 18;
// What finding an item costs beside its bytes, counted in elements.
constexpr int64_t kItemCost = 4;
// One id for each cache line.
constexpr int64_t kDensePace = 64;

__attribute__((noinline, cold)) void refuse(const LookupProblem& problem, int64_t position,
                                            int64_t id, char* to) {
  problem.axis.report(position, id);
  std::memset(to, problem.filler, problem.item_bytes);
}

// Everything that the loop reads is copied first, since a store of bytes might change any memory.
template <class Id, int64_t kBytes>
void copy_elements(const LookupProblem& problem, int64_t length, const Offsets<4>& run) {
  const Layout<4>& items = problem.items;
  const Id* const ids = static_cast<const Id*>(problem.axis.ids) + run[kIds];
  const char* const table = problem.table;
  char* const out = problem.out + run[kResult];
  const int64_t id_step = items.inner_stride(kIds);
  const int64_t table_step = items.inner_stride(kTable);
  const int64_t out_step = items.inner_stride(kResult);
  const int64_t place_step = problem.axis.places.inner_stride(0);
  const int64_t size = problem.axis.size();
  const int64_t wrap = problem.axis.wrap;
  int64_t line = run[kTable];
  // Where the ids touch most of a dense line, the next line is asked for in order meanwhile.
  // Otherwise every first touch would wait for memory.
  const int64_t pace = ceil_div(size * kBytes, items.inner_size());
  const bool fetches =
      items.rank > 1 && table_step == 0 && place_step == kBytes && pace <= kDensePace;
  const int64_t next_line = fetches ? line + items.strides[items.rank - 2][kTable] : 0;
  for (int64_t i = 0; i < length; ++i, line += table_step) {
    // As an integer, since the line after the last lies outside the table.
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(table) + (next_line + i * pace);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    if (fetches) __builtin_prefetch(reinterpret_cast<const void*>(ahead));
    const auto id = static_cast<int64_t>(ids[i * id_step]);
    const int64_t place = IdAxis::place_of(id, size, wrap);
    if (place >= 0) {
      std::memcpy(out + i * out_step, table + (line + place * place_step), kBytes);
    } else {
      refuse(problem, run[kPosition] + i * items.inner_stride(kPosition), id, out + i * out_step);
    }
  }
}

void look_up_elements(Runtime& runtime, const LookupProblem& problem) {
  void (*copy)(const LookupProblem&, int64_t, const Offsets<4>&) = nullptr;
  visit_integer(problem.axis.dtype, [&](auto type) {
    visit_element_size(problem.item_bytes, [&](auto size) {
      copy = copy_elements<decltype(type), decltype(size)::value>;
    });
  });
  runtime.executor.for_each(problem.items.count, kItemCost, [&](int64_t begin, int64_t end, int) {
    problem.items.for_each_run(
        begin, end, [&](int64_t, int64_t length, Offsets<4> run) { copy(problem, length, run); });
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
  const int64_t cost = kItemCost + std::min(bytes, kLongestPiece) / 4;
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
