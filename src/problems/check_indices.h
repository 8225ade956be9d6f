// check_indices: reports the first id that is neither in range nor ignored.
#pragma once

#include <cstdint>

#include "problems/operands.h"

namespace logitkit {

struct CheckIndicesProblem {
  Memory<const void> ids;
  DType dtype;
  Layout<1> layout;
  IdRange range;
  FaultSink faults;
};

}  // namespace logitkit
