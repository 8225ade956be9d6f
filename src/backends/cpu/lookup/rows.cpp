// Lookups of whole rows on the CPU, as in embedding. A batch of ids is checked first, so that later
// rows can be prefetched while earlier ones are copied.
#include "core/runtime.h"
#include "rules/lookup.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "backends/cpu/element_size.h"
#include "backends/cpu/lookup/elements.h"
#include "backends/cpu/lookup/id_reader.h"
#include "backends/cpu/simd/dispatch.h"
#include "backends/cpu/walk.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/lookup/rows.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kBatch = 256;
constexpr int64_t kMostRowsAhead = 16;
// The output is prefetched this many bytes ahead, since a store that misses the cache stalls too.
constexpr int64_t kOutputLead = 1024;
// A lookup evicts less of the cache than a pass over a whole input, so it streams only larger
// outputs.
constexpr int64_t kSmallestStreamedRows = 2 * kSmallestStreamedOutput;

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
    put(hn::LoadU(Tag<uint8_t>(), reinterpret_cast<const uint8_t*>(from + i)), to + i, kStream);
  }
#endif
}

// Copies a row of more than one cache line, and prefetches as many bytes at `later`.
HWY_INLINE void copy_row(const Move move, int64_t bytes, const char* later) {
  for (int64_t done = 0; done < bytes - kCacheLine; done += kCacheLine) {
    prefetch(later, done);
    prefetch(move.to, done + kOutputLead);
    copy_line<false>(move.from + done, move.to + done);
  }
  prefetch(later, bytes - 1);
  copy_line<false>(move.from + (bytes - kCacheLine), move.to + (bytes - kCacheLine));
}

// The same with non-temporal stores. The partial lines at both ends use memcpy, because an ordinary
// store into a streamed line would read that line from memory.
HWY_INLINE void stream_row(const Move move, int64_t bytes, const char* later) {
  auto done = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(move.to) % kCacheLine);
  if (done > 0) std::memcpy(move.to, move.from, done);
  prefetch(later, 0);
  for (; done + kCacheLine <= bytes; done += kCacheLine) {
    prefetch(later, done + kCacheLine);
    copy_line<true>(move.from + done, move.to + done);
  }
  prefetch(later, bytes - 1);
  if (done < bytes) std::memcpy(move.to + done, move.from + done, bytes - done);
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
    // A very long row prefetches its own continuation and not a later row.
    const bool very_long = bytes > 4 * kPrefetchBytes;
    const char* later = very_long ? moves[i].from + kPrefetchBytes : moves[i + ahead].from;
    kStream ? stream_row(moves[i], bytes, later) : copy_row(moves[i], bytes, later);
  }
}

// `moves` has room for kMostRowsAhead entries after `count`, which the prefetches read.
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

// Checks ids, collects their rows into a batch, and copies the same byte range of each row.
class RowCopier {
 public:
  RowCopier(const LookupProblem& problem, int64_t first_byte, int64_t bytes)
      : problem_(problem),
        first_byte_(first_byte),
        bytes_(bytes),
        stream_(bytes >= kShortestStreamedBytes &&
                problem.items.count * problem.item_bytes >= kSmallestStreamedRows) {}

  template <class Ids>
  HWY_NOINLINE void add(const Ids ids, const Rectangle<4> items) {
    const IdAxis axis = problem_.axis;
    const char* const table = problem_.table;
    char* const out = problem_.out;
    const int64_t first_byte = first_byte_;
    int64_t count = count_;
    for (int64_t row = 0; row < items.rows; ++row) {
      for (int64_t i = 0; i < items.length; ++i) {
        const int64_t id = ids[items.offset(kIds, row, i)];
        const int64_t place = place_of(axis, id);
        char* const to = out + (items.offset(kResult, row, i) + first_byte);
        if (HWY_UNLIKELY(place < 0)) {
          refuse_item(problem_, items.offset(kPosition, row, i), id, to, bytes_);
          continue;
        }
        const int64_t from = items.offset(kTable, row, i) + place_offset(axis, place) + first_byte;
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

// Copies bytes [first_byte, first_byte + bytes) of items [begin, end).
void copy_rows(const LookupProblem& problem, int64_t begin, int64_t end, int64_t first_byte,
               int64_t bytes) {
  RowCopier copier(problem, first_byte, bytes);
  for_each_rectangle(problem.items, begin, end, [&](const Rectangle<4>& items) HWY_ATTR {
    visit_ids(problem.axis.ids, problem.axis.dtype,
              [&](auto ids) HWY_ATTR { copier.add(ids, items); });
  });
  copier.finish();
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {
namespace {

// Longer rows are cut, so that threads can share a few of them.
constexpr int64_t kLongestPiece = int64_t{1} << 18;
// The fixed work of a row, for the executor, in units of one element.
constexpr int64_t kRowCost = 16;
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
