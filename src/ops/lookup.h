// What embedding, index_select, gather and index share: which table element each element of the
// result comes from, and the step from there to a back end.
#pragma once

#include <cstdint>
#include <functional>

#include "logitkit/tensor.h"
#include "ops/axis.h"
#include "ops/call.h"

namespace logitkit {

// Gives the output once its shape is known. Bindings allocate it then.
using MakeOutput = std::function<View(const Dims& shape)>;

inline MakeOutput existing(const View& out) {
  return [&out](const Dims& /*shape*/) { return out; };
}

// Its views have been checked.
struct Lookup {
  const char* table_name;
  ConstView table;  // In backward, the gradient.
  const char* ids_name;
  ConstView ids;
  void (*raise)(const Fault&);  // A fault's detail is `axis`.
  int axis = 0;
  // How many axes of the table, from `axis` on, the ids count through in row-major order.
  int num_axes = 1;
  // An id chooses one element, as in gather, and not a whole slice.
  bool per_element = false;
  bool wraps = false;    // Negative ids count from the end.
  bool ascends = false;  // The ids are known to be sorted.
  int64_t padding = -1;  // The place that gets no gradient.

  Dims result_shape(const Call& call) const;
};

void run_lookup(Call& call, const Lookup& lookup, const View& out);

// `grad` is `lookup.table`.
void run_lookup_backward(Call& call, const Lookup& lookup, const ConstView& upstream,
                         const View& grad);

// The checks of `out`, and of `upstream` and `grad`, that need no shape.
void check_output(const Call& call, const View& out, const Named& table, const Named& ids);
void check_gradients(const Call& call, const ConstView& upstream, const View& grad,
                     const Named& ids);

// Ids where a mask could stand too.
void check_not_uint8(const Call& call, const char* name, const ConstView& ids);

// The IndexError of index_select and gather.
void raise_outside_axis(const Fault& fault);

}  // namespace logitkit
