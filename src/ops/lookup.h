// What embedding, index_select, gather and index share. A Lookup says which element of the table
// each element of the result comes from, and the functions here run it on a back end.
#pragma once

#include <cstdint>

#include "logitkit/tensor.h"
#include "ops/axis.h"
#include "ops/call.h"

namespace logitkit {

// The views in it must have been checked.
struct Lookup {
  const char* table_name;
  ConstView table;  // In backward, the gradient.
  const char* ids_name;
  ConstView ids;
  void (*raise)(const Fault&);  // Words a bad id. The fault's `detail` is `axis`.
  int axis = 0;
  // An id is a row-major index into this many axes of the table, from `axis` on.
  int num_axes = 1;
  // An id chooses one element, as in gather, and not a whole slice.
  bool per_element = false;
  bool wraps = false;    // Negative ids count from the end.
  bool ascends = false;  // The ids are known to be sorted.
  int64_t padding = -1;  // The id whose slice gets no gradient, or -1.

  Dims result_shape(const Call& call) const;
};

void run_lookup(Call& call, const Lookup& lookup, const View& out);

// `grad` must be the same view as `lookup.table`.
void run_lookup_backward(Call& call, const Lookup& lookup, const ConstView& upstream,
                         const View& grad);

// Call::output for `out`, which has the table's dtype and overlaps neither argument.
View lookup_output(const Call& call, const View& given, const Dims& shape, const Named& table,
                   const Named& ids);

// Checks `upstream` and `grad`, except for their shapes.
void check_gradients(const Call& call, const ConstView& upstream, const View& grad,
                     const Named& ids);

// Refuses uint8 ids, which could be meant as a mask.
void check_not_uint8(const Call& call, const char* name, const ConstView& ids);

// Throws the IndexError of index_select and gather.
void raise_outside_axis(const Fault& fault);

}  // namespace logitkit
