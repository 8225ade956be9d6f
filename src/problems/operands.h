// The kinds of operand that problems are made of. A problem is a plain struct that tells one kernel
// what to read and write, and how it is set. Its arguments have been checked and its shapes folded.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/fault.h"
#include "core/layout.h"
#include "core/memory.h"

namespace logitkit {

// A tensor and its stride along the axis that the operator works on. The strides of its other axes
// are in the problem's Layout.
template <class T>
struct AxisTensor {
  Memory<T> data;  // Null if the call has no such tensor.
  DType dtype;
  int64_t stride;
};

// A number that the caller gives either as a value or as a tensor on the device.
struct NumberSource {
  Memory<const void> data;  // Null when `value` holds the number.
  DType dtype;
  double value;
};

// Ids in [0, bound) are valid. If `ignores`, an id equal to `ignore_index` is skipped.
struct IdRange {
  int64_t bound;
  int64_t ignore_index;
  bool ignores;
};

}  // namespace logitkit
