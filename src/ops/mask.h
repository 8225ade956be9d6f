// What masked_select and index share: counting a mask, and moving what it selects.
#pragma once

#include <cstdint>

#include "logitkit/tensor.h"
#include "ops/call.h"
#include "problems/masked_select.h"

namespace logitkit {

// A checked mask, counted on its device.
class Mask {
 public:
  // `mask` has been broadcast to the shape of the masked tensor, whose strides are
  // `masked_strides`.
  Mask(Call& call, const char* name, const ConstView& mask, const Dims& masked_strides);

  // The number of selected elements. It waits for the device.
  int64_t total() const;

  // Copies the selected elements to `list`, which has one axis of exactly total() elements.
  void pack(const ConstView& masked, const View& list) const;

  // The masked tensor's offsets at the selected elements, as int64 ids in the workspace.
  ConstView pack_offsets(int64_t total) const;

  // Backward calls do not wait for the count, so here a count that differs from the length of
  // `upstream` is reported as a fault. `offsets_for` returns valid offsets even then.
  void unpack(const ConstView& upstream, const View& masked) const;
  ConstView offsets_for(const ConstView& upstream) const;

 private:
  FaultSink length_sink(const ConstView& upstream) const;
  ConstView offsets(int64_t count, const FaultSink& faults) const;

  Call& call_;
  const char* name_;
  CountedMask counted_;
};

}  // namespace logitkit
