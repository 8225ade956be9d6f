// Moving elements between a tensor under a mask and a packed list of the selected ones.
#pragma once

#include <cstdint>

#include "core/fault.h"
#include "core/layout.h"

namespace logitkit {

enum MaskOperand : uint8_t { kMask, kMasked };

// A mask cut into tiles, so that each can be packed without knowing the others.
struct CountedMask {
  const uint8_t* mask;
  Layout<2> layout;  // In elements.
  int64_t tile_size;
  int64_t num_tiles;
  // On the device: the selected elements before each tile, and last of all their total.
  int64_t* before;
};

enum class MaskMove : uint8_t {
  kPack,         // From the masked tensor to the list.
  kPackOffsets,  // The same, of the masked tensor's offsets as int64, not of its elements.
  kUnpack,       // From the list to the masked tensor, with zeros between.
};

struct MaskProblem {
  CountedMask counted;
  MaskMove move;
  const void* from;
  void* to;
  int element_bytes;
  int64_t list_size;  // Nothing past it is touched, whatever the mask holds.
  int64_t list_stride;
  // Told of a total other than list_size, if it has a block.
  FaultSink faults;
};

}  // namespace logitkit
