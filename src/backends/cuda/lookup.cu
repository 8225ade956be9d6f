// Copies the items that ids select, in the widest words that the addresses allow. Every thread
// checks the id that it uses, and has several loads in flight before its first store.
#include "core/runtime.h"
#include "rules/lookup.h"

#include "backends/cuda/lane_group.cuh"
#include "backends/cuda/words.cuh"
#include "rules/number.h"

namespace logitkit::cuda {
namespace {

constexpr int kInFlight = 4;

struct Arguments {
  LookupProblem problem;
  int64_t words;   // In an item.
  int64_t pieces;  // Of an item. A LaneGroup copies one piece.
  int group_size;
};

// A piece is long enough that finding it costs little, and short enough to spread a few long rows.
constexpr int64_t kWordsInPiece = 2 * kInFlight * kWarp;

// For items of one word, and for empty items, whose ids are only checked.
template <class Word>
__global__ void __launch_bounds__(kBlockThreads, kFewestResidentBlocks)
    copy_elements(const __grid_constant__ Arguments args) {
  const LookupProblem& problem = args.problem;
  const IdAxis& axis = problem.axis;
  const int64_t count = problem.items.count;
  for (int64_t first = int64_t{blockIdx.x} * kBlockThreads * kInFlight + threadIdx.x; first < count;
       first += grid_threads() * kInFlight) {
    Offsets<4> at[kInFlight] = {};
    int64_t ids[kInFlight] = {};
    Word words[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k * kBlockThreads >= count) continue;
      at[k] = problem.items.offsets(first + k * kBlockThreads);
      ids[k] = load_integer(axis.ids, axis.dtype, at[k][kIds]);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int64_t place = place_of(axis, ids[k]);
      const bool reads = first + k * kBlockThreads < count && place >= 0 && args.words > 0;
      words[k] = reads
                     ? load_word<Word>(problem.table + (at[k][kTable] + place_offset(axis, place)))
                     : repeated_byte<Word>(problem.filler);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k * kBlockThreads >= count) continue;
      if (args.words > 0) store_word(problem.out + at[k][kResult], words[k]);
      if (place_of(axis, ids[k]) < 0) report_id(axis, at[k][kPosition], ids[k]);
    }
  }
}

template <class Word>
__global__ void __launch_bounds__(kBlockThreads) copy_rows(const __grid_constant__ Arguments args) {
  const LookupProblem& problem = args.problem;
  const IdAxis& axis = problem.axis;
  constexpr int64_t kSize = sizeof(Word);
  for_each_item(
      problem.items.count * args.pieces, args.group_size, [&](int64_t piece, LaneGroup lanes) {
        const int64_t item = args.pieces == 1 ? piece : piece / args.pieces;
        const int64_t begin = (piece - item * args.pieces) * kWordsInPiece;
        const int count = static_cast<int>(args.words - begin < kWordsInPiece ? args.words - begin
                                                                              : kWordsInPiece);
        const Offsets<4> at = problem.items.offsets(item);
        const int64_t id = load_integer(axis.ids, axis.dtype, at[kIds]);
        const int64_t place = place_of(axis, id);
        char* const to = problem.out + (at[kResult] + begin * kSize);
        if (place < 0) {
          if (lanes.lane == 0 && begin == 0) report_id(axis, at[kPosition], id);
          for (int i = lanes.lane; i < count; i += lanes.size) {
            store_word(to + i * kSize, repeated_byte<Word>(problem.filler));
          }
          return;
        }
        const char* const from =
            problem.table + (at[kTable] + place_offset(axis, place) + begin * kSize);
        for (int first = lanes.lane; first < count; first += kInFlight * lanes.size) {
          Word words[kInFlight] = {};
#pragma unroll
          for (int k = 0; k < kInFlight; ++k) {
            const int i = first + k * lanes.size;
            if (i < count) words[k] = load_word<Word>(from + i * kSize);
          }
#pragma unroll
          for (int k = 0; k < kInFlight; ++k) {
            const int i = first + k * lanes.size;
            if (i < count) store_word(to + i * kSize, words[k]);
          }
        }
      });
}

}  // namespace

void lookup(Runtime& runtime, const LookupProblem& problem) {
  const Layout<4>& items = problem.items;
  Alignment alignment;
  alignment.see(problem.item_bytes).see_address(problem.table).see_address(problem.out);
  alignment.see(items, kTable, items.rank).see(items, kResult, items.rank);
  alignment.see(problem.axis.places, 0, problem.axis.places.rank);
  const int64_t words = problem.item_bytes / alignment.bytes();
  Arguments args{problem, words, ceil_div(words, kWordsInPiece), 2};
  while (args.group_size < kWarp && args.group_size * kInFlight < words) args.group_size *= 2;
  visit_word(alignment.bytes(), [&](auto word) {
    using Word = decltype(word);
    if (words <= 1) {
      launch(runtime, copy_elements<Word>, blocks_for(ceil_div(items.count, kInFlight)),
             kBlockThreads, args);
    } else {
      launch(runtime, copy_rows<Word>, blocks_for(items.count * args.pieces * args.group_size),
             kBlockThreads, args);
    }
  });
}

}  // namespace logitkit::cuda
