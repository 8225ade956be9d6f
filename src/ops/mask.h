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
  // `mask` has been broadcast, and `masked_strides` are those of a tensor of its shape.
  Mask(Call& call, const char* name, const ConstView& mask, const Dims& masked_strides);

  // Waits for the number of selected elements.
  int64_t total() const;

  // `list` has one axis, and exactly total() elements.
  void pack(const ConstView& masked, const View& list) const;

  // The masked tensor's offsets at the selected elements, as int64 ids in the workspace.
  ConstView pack_offsets(int64_t total) const;

  // For backward calls, which do not wait: a total other than the length of `upstream` is a fault.
  // The result of `offsets_for` is sound even then.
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
