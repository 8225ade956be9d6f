// Counting a mask, and moving elements between the masked tensor and a packed list.
#pragma once

#include <cstdint>

#include "problems/operands.h"

namespace logitkit {

enum MaskOperand : uint8_t { kMask, kMasked };

struct MaskCountProblem {
  Memory<const uint8_t> mask;
  Layout<2> layout;  // In elements.
};

// A mask cut into tiles, with a prefix sum of their counts, so that tiles can be packed in
// parallel.
struct CountedMask {
  Memory<const uint8_t> mask;
  Layout<2> layout;
  int64_t tile_size;
  int64_t num_tiles;
  // In the workspace: before[t] elements are selected before tile t, and before[num_tiles] in all.
  Memory<int64_t> before;
};

enum class MaskMove : uint8_t {
  kPack,         // Copies the selected elements to the list.
  kPackOffsets,  // Writes their offsets to the list, as int64.
  kUnpack,       // Copies the list to the selected elements, and sets the others to zero.
};

struct MaskProblem {
  CountedMask counted;
  MaskMove move;
  Memory<const void> from;
  Memory<void> to;
  int element_bytes;
  int64_t list_size;  // Nothing past it is touched, whatever the mask holds.
  int64_t list_stride;
  // If it has a block, a total other than list_size is reported to it.
  FaultSink faults;
};

}  // namespace logitkit
