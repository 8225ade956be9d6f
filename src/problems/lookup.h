// Reading a table by ids, and summing gradients back into it: embedding, index_select, gather,
// index.
#pragma once

#include <cstdint>

#include "problems/operands.h"

namespace logitkit {

// The tensors that a lookup walks together.
enum LookupOperand : uint8_t {
  kResult,    // The output, or its upstream gradient.
  kTable,     // The table or its gradient, as if every id were 0.
  kIds,       // Always counted in elements.
  kPosition,  // The id's row-major position, for errors.
};

// The ids, and the axis of the table that they index. A place is a valid index on that axis.
struct IdAxis {
  Memory<const void> ids;
  DType dtype;
  Layout<1> places;  // It has several axes only if the ids come from a mask over several.
  int64_t wrap;      // Added to a negative id: the number of places if they wrap, and otherwise 0.
  int dim;           // For the error message.
  FaultSink faults;

  LK_HOST_DEVICE int64_t size() const { return places.count; }
};

// Copies items. An item is a run of bytes that one id selects, such as a row of an embedding table.
// Offsets in the table and the result are in bytes.
struct LookupProblem {
  Memory<const char> table;
  Memory<char> out;
  Layout<4> items;
  int64_t item_bytes;  // 0 if the result is empty, so that the ids are only checked.
  uint8_t filler;      // Every byte of a bad id's item.
  IdAxis axis;
};

// grad[line, ids[line, i]] += upstream[line, i], for a gradient that is not empty. `lines` walks
// the axes that the ids do not index, and `list` walks i. An element's offset is the sum of its
// offsets in the two, in elements.
struct LookupBackwardProblem {
  Memory<const void> upstream;
  Memory<void> grad;
  DType dtype;
  Layout<4> lines;
  Layout<4> list;
  Layout<1> whole_grad;  // In the order of memory, for clearing it.
  bool shares_ids;       // Every line has the same ids.
  bool ascends;          // The ids are known to be sorted.
  int64_t padding;       // The place that receives no gradient, or -1.
  IdAxis axis;
};

}  // namespace logitkit
