// Reading a table by ids, and summing gradients back into it. embedding, index_select, gather and
// index all come down to these two problems.
#pragma once

#include <cstdint>

#include "core/fault.h"
#include "core/layout.h"
#include "core/portable.h"

namespace logitkit {

// The tensors that a lookup walks together.
enum LookupOperand : uint8_t {
  kResult,    // The output, or its gradient.
  kTable,     // The table, or its gradient, at place 0.
  kIds,       // In elements.
  kPosition,  // The id's row-major position, for errors.
};

// Ids, and the places in a table that they choose among.
struct IdAxis {
  const void* ids;
  DType dtype;
  Layout<1> places;  // Several axes only under a mask.
  int64_t wrap;      // Added to a negative id: 0, or the number of places.
  int dim;
  FaultSink faults;

  LK_HOST_DEVICE int64_t size() const { return places.count; }

  // -1 for a bad id.
  static LK_HOST_DEVICE int64_t place_of(int64_t id, int64_t size, int64_t wrap) {
    const int64_t place = id < 0 ? id + wrap : id;
    return static_cast<uint64_t>(place) < static_cast<uint64_t>(size) ? place : -1;
  }
  LK_HOST_DEVICE int64_t place_of(int64_t id) const { return place_of(id, size(), wrap); }

  LK_HOST_DEVICE int64_t offset_of(int64_t place) const {
    return places.rank == 1 ? place * places.strides[0][0] : places.offsets(place)[0];
  }

  LK_HOST_DEVICE void report(int64_t position, int64_t id) const {
    faults.report(position, id, dim);
  }
};

// Copies items, each a run of bytes under one id. Offsets in the table and the result are in bytes.
struct LookupProblem {
  const char* table;
  char* out;
  Layout<4> items;
  int64_t item_bytes;  // 0 when the result is empty, and the ids are only checked.
  uint8_t filler;      // Every byte of a bad id's item.
  IdAxis axis;
};

// Each line of the table runs along the id axis, and receives a list of upstream elements. Offsets
// are in elements, and those of `lines` and `list` add up.
struct LookupBackwardProblem {
  const void* upstream;
  void* grad;
  DType dtype;
  Layout<4> lines;
  Layout<4> list;
  Layout<1> whole_grad;  // In the order of memory.
  bool shares_ids;       // Every line has the same ids.
  bool ascends;          // The list is known to be sorted.
  int64_t padding;       // The place that receives nothing, or -1.
  IdAxis axis;
};

// Where terms are sorted by place, a place's terms are summed in groups of this many, counted from
// its first, and so are the groups' sums. One frequent id then keeps a whole GPU busy, and the
// rounding error grows more slowly.
inline constexpr int64_t kTermsInGroup = 64;
inline constexpr int kGroupLevels = 2;

LK_HOST_DEVICE constexpr int64_t terms_at_level(int level) {
  int64_t terms = 1;
  for (int i = 0; i < level; ++i) terms *= kTermsInGroup;
  return terms;
}

}  // namespace logitkit
