// masked_select and its gradient on the CPU. The first pass counts the selected elements of each
// tile, and a prefix sum gives each tile its offset in the output list. The second pass reads the
// mask as 64-bit words and visits their set bits, which is several times faster than the Compress
// of Highway 1.0.3.
#include "problems/masked_select.h"
#include "core/runtime.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "backends/cpu/element_size.h"
#include "backends/cpu/simd/dispatch.h"
#include "backends/cpu/walk.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/masked_select.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kWord = 64;

// Packs `count` <= kWord bytes of the mask into a word: bit i is set if byte i is not 0.
HWY_INLINE uint64_t mask_word(const uint8_t* mask, int64_t stride, int64_t count) {
  uint64_t word = 0;
  if (stride == 1 && count == kWord) {
    const Tag<uint8_t> bytes;
    prefetch(mask, kPrefetchBytes);
    for (int64_t i = 0; i < kWord; i += kLanes<uint8_t>) {
      uint8_t bits[8] = {};
      hn::StoreMaskBits(bytes, hn::Eq(hn::LoadU(bytes, mask + i), hn::Zero(bytes)), bits);
      word |= bits_as<uint64_t>(bits) << i;
    }
    return ~word;
  }
  if (stride == 0) return *mask == 0 ? 0 : ~uint64_t{0} >> (kWord - count);
  for (int64_t i = 0; i < count; ++i) word |= uint64_t{mask[i * stride] != 0} << i;
  return word;
}

// Calls `visit(word, count, offset in the masked tensor)` for the tile, kWord elements at a time.
template <class Visitor>
HWY_INLINE void for_each_word(const CountedMask& counted, int64_t tile, const Visitor& visit) {
  const uint8_t* const mask = counted.mask;
  const int64_t begin = tile * counted.tile_size;
  const int64_t end = std::min(counted.layout.count, begin + counted.tile_size);
  for_each_rectangle(counted.layout, begin, end, [&](const Rectangle<2> piece) HWY_ATTR {
    for (int64_t row = 0; row < piece.rows; ++row) {
      for (int64_t i = 0; i < piece.length; i += kWord) {
        const int64_t count = std::min(kWord, piece.length - i);
        visit(mask_word(mask + piece.offset(kMask, row, i), piece.along[kMask], count), count,
              piece.offset(kMasked, row, i));
      }
    }
  });
}

// The part of the list that one tile fills or reads.
struct ListPart {
  int64_t next;
  int64_t end;

  ListPart(const MaskProblem& problem, int64_t tile)
      : next(std::min(problem.counted.before[tile], problem.list_size)),
        end(std::min(problem.counted.before[tile + 1], problem.list_size)) {}

  // Calls `visit(bit, index in the list)` for each set bit, and never goes past `end`.
  template <class Visitor>
  HWY_INLINE void take(uint64_t word, const Visitor& visit) {
    const int64_t stop = std::min(end, next + std::popcount(word));
    for (; next < stop; ++next, word &= word - 1) visit(int64_t{std::countr_zero(word)}, next);
  }
};

template <int64_t kBytes>
void pack(const MaskProblem& problem, int64_t tile) {
  const auto* const masked = static_cast<const char*>(problem.from);
  auto* const list = static_cast<char*>(problem.to);
  const int64_t step = problem.counted.layout.inner_stride(kMasked) * kBytes;
  const int64_t list_step = problem.list_stride * kBytes;
  const bool dense = step == kBytes && list_step == kBytes;
  ListPart part(problem, tile);
  // A sparse mask touches few cache lines, so prefetching them all would waste bandwidth.
  const bool reads_all =
      dense && (part.end - part.next) * kCacheLine >= problem.counted.tile_size * kBytes / 8;
  for_each_word(problem.counted, tile, [&](uint64_t word, int64_t, int64_t offset) HWY_ATTR {
    const char* const from = masked + offset * kBytes;
    for (int64_t line = 0; reads_all && line < kBytes; ++line) {
      prefetch(from, kPrefetchBytes + line * kCacheLine);
    }
    if (word == ~uint64_t{0} && dense && part.next + kWord <= part.end) {
      std::memcpy(list + part.next * kBytes, from, kWord * kBytes);
      part.next += kWord;
      return;
    }
    part.take(word, [&](int64_t bit, int64_t index) {
      std::memcpy(list + index * list_step, from + bit * step, kBytes);
    });
  });
}

void pack_offsets(const MaskProblem& problem, int64_t tile) {
  auto* const list = static_cast<int64_t*>(problem.to);
  const int64_t step = problem.counted.layout.inner_stride(kMasked);
  ListPart part(problem, tile);
  for_each_word(problem.counted, tile, [&](uint64_t word, int64_t, int64_t offset) HWY_ATTR {
    part.take(word, [&](int64_t bit, int64_t index) { list[index] = offset + bit * step; });
  });
}

template <int64_t kBytes>
void unpack(const MaskProblem& problem, int64_t tile) {
  const auto* const list = static_cast<const char*>(problem.from);
  auto* const masked = static_cast<char*>(problem.to);
  const int64_t step = problem.counted.layout.inner_stride(kMasked) * kBytes;
  const int64_t list_step = problem.list_stride * kBytes;
  ListPart part(problem, tile);
  for_each_word(problem.counted, tile, [&](uint64_t word, int64_t count, int64_t offset) HWY_ATTR {
    char* const to = masked + offset * kBytes;
    if (step == kBytes) {
      std::memset(to, 0, count * kBytes);
    } else {
      for (int64_t i = 0; i < count; ++i) std::memset(to + i * step, 0, kBytes);
    }
    part.take(word, [&](int64_t bit, int64_t index) {
      std::memcpy(to + bit * step, list + index * list_step, kBytes);
    });
  });
}

}  // namespace

int64_t count_tile(const CountedMask& counted, int64_t tile) {
  int64_t selected = 0;
  for_each_word(counted, tile,
                [&](uint64_t word, int64_t, int64_t) HWY_ATTR { selected += std::popcount(word); });
  return selected;
}

void move_tile(const MaskProblem& problem, int64_t tile) {
  if (problem.move == MaskMove::kPackOffsets) return pack_offsets(problem, tile);
  visit_element_size(problem.element_bytes, [&](auto size) HWY_ATTR {
    constexpr int64_t kBytes = decltype(size)::value;
    problem.move == MaskMove::kPack ? pack<kBytes>(problem, tile) : unpack<kBytes>(problem, tile);
  });
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {
namespace {

// Small enough to share a modest mask among threads, large enough that the counts are few.
constexpr int64_t kTileSize = int64_t{1} << 14;
// Counting covers this many mask bytes in the time that it takes to move one element.
constexpr int64_t kCountedPerMoved = 16;

}  // namespace

CountedMask count_mask(Runtime& runtime, const MaskCountProblem& problem) {
  const auto& [mask, layout] = problem;
  const int64_t tiles = ceil_div(layout.count, kTileSize);
  const CountedMask counted{mask, layout, kTileSize, tiles,
                            runtime.workspace.reserve<int64_t>(tiles + 1)};
  const auto count = LK_SIMD_KERNEL(runtime.simd_target, count_tile);
  runtime.executor.for_each(tiles, kTileSize / kCountedPerMoved,
                            [&](int64_t begin, int64_t end, int) {
                              for (int64_t tile = begin; tile < end; ++tile)
                                counted.before[tile + 1] = count(counted, tile);
                            });
  counted.before[0] = 0;
  int64_t* const before = counted.before;
  std::partial_sum(before, before + tiles + 1, before);
  return counted;
}

void move_masked(Runtime& runtime, const MaskProblem& problem) {
  const CountedMask& counted = problem.counted;
  const int64_t total = counted.before[counted.num_tiles];
  if (problem.faults.block != nullptr && total != problem.list_size)
    problem.faults.report(0, total);
  const auto move = LK_SIMD_KERNEL(runtime.simd_target, move_tile);
  runtime.executor.for_each(counted.num_tiles, kTileSize, [&](int64_t begin, int64_t end, int) {
    for (int64_t tile = begin; tile < end; ++tile) move(problem, tile);
  });
}

}  // namespace logitkit::cpu
#endif
