// Merges the row statistics of every rank's slice of the vocabulary.
#pragma once

#include <cstdint>

#include "problems/cross_entropy.h"

namespace logitkit {

struct SliceMerge {
  DType dtype;
  Memory<const void> parts;  // Shape (ranks, kSliceStats, positions).
  Memory<void> whole;        // Shape (kSliceStats, positions).
  int64_t ranks;
  int64_t positions;
  double slope;  // LogitMap::slope.
};

}  // namespace logitkit
