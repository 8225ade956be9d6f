#include "ops/lookup.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <span>
#include <utility>

#include "core/dtype.h"
#include "core/layout.h"
#include "core/text.h"
#include "ops/id_error.h"
#include "problems/lookup.h"

namespace logitkit {
namespace {

Dims part_of(const Dims& dims, int first, int count) {
  return Dims(std::span(dims.begin() + first, static_cast<size_t>(count)));
}

Dims scaled(Dims strides, int64_t factor) {
  for (int axis = 0; axis < strides.size(); ++axis) strides[axis] *= factor;
  return strides;
}

// Some axes of the result, with each operand's strides along them.
struct Axes {
  Dims shape;
  std::array<Dims, 4> strides;

  void add(int64_t size, const std::array<int64_t, 4>& steps) {
    shape.push_back(size);
    for (size_t operand = 0; operand < steps.size(); ++operand) {
      strides[operand].push_back(steps[operand]);
    }
  }
  Layout<4> fold() const { return fold_layout<4>(shape, strides); }
};

// Calls `visit(size, steps, in_list)` for each axis of the result. `in_list` is true for an axis
// along which the position in the table changes only through the id.
template <class Visitor>
void for_each_result_axis(const Lookup& lookup, const ConstView& result, const Visitor& visit) {
  const ConstView& ids = lookup.ids;
  const Dims positions = contiguous_strides(ids.shape);
  const int list_axes = lookup.per_element ? 1 : ids.rank();
  for (int axis = 0; axis < result.rank(); ++axis) {
    const bool in_list = axis >= lookup.axis && axis < lookup.axis + list_axes;
    std::array<int64_t, 4> steps{result.strides[axis]};
    if (!in_list) {
      const int table_axis = axis < lookup.axis ? axis : axis - list_axes + lookup.num_axes;
      steps[kTable] = lookup.table.strides[table_axis];
    }
    if (in_list || lookup.per_element) {
      const int id_axis = lookup.per_element ? axis : axis - lookup.axis;
      steps[kIds] = ids.strides[id_axis];
      // Along an expanded axis the id repeats, so its copies can be treated as one slice. An error
      // still names the right position, since the first bad copy is at index 0.
      steps[kPosition] = steps[kIds] == 0 ? 0 : positions[id_axis];
    }
    visit(result.shape[axis], steps, in_list);
  }
}

IdAxis id_axis(Call& call, const Lookup& lookup, int64_t stride_factor) {
  const Dims strides = part_of(lookup.table.strides, lookup.axis, lookup.num_axes);
  const Layout<1> places = fold_layout<1>(part_of(lookup.table.shape, lookup.axis, lookup.num_axes),
                                          {scaled(strides, stride_factor)});
  // A uint64 whose bits are negative as an int64 is a huge id, and must not count from the end.
  const bool wraps = lookup.wraps && !is_unsigned(lookup.ids.dtype);
  return {.ids = memory_of(lookup.ids),
          .dtype = lookup.ids.dtype,
          .places = places,
          .wrap = wraps ? places.count : 0,
          .dim = lookup.axis,
          .faults = call.fault_sink(lookup.ids_name, lookup.ids,
                                    {.raise = lookup.raise, .bound = places.count})};
}

// Checks the ids of a lookup that has no elements to copy.
void only_check_ids(Call& call, const Lookup& lookup) {
  const ConstView& ids = lookup.ids;
  const Layout<4> items =
      fold_layout<4>(ids.shape, {Dims{}, Dims{}, ids.strides, contiguous_strides(ids.shape)});
  if (items.count > 0)
    call.run(&Backend::lookup, {.items = items, .axis = id_axis(call, lookup, 0)});
}

// If the last axis is dense in the table and in the result, and the id is constant along it, it
// becomes part of the item that is copied.
void absorb_last_axis(LookupProblem& problem) {
  Layout<4>& items = problem.items;
  if (items.inner_stride(kIds) != 0 || items.inner_stride(kResult) != problem.item_bytes ||
      items.inner_stride(kTable) != problem.item_bytes) {
    return;
  }
  problem.item_bytes *= items.inner_size();
  items.count /= items.inner_size();
  if (items.rank > 1) {
    --items.rank;
  } else {
    items.shape[0] = 1;
  }
}

Layout<1> in_memory_order(const Dims& shape, const Dims& strides) {
  std::array<std::pair<int64_t, int>, kMaxRank> axes{};
  for (int axis = 0; axis < kMaxRank; ++axis) {
    axes[axis] = {axis < shape.size() ? -std::abs(strides[axis]) : 1, axis};
  }
  std::sort(axes.begin(), axes.end());
  Dims sorted_shape;
  Dims sorted_strides;
  for (int i = 0; i < shape.size(); ++i) {
    sorted_shape.push_back(shape[axes[i].second]);
    sorted_strides.push_back(strides[axes[i].second]);
  }
  return fold_layout<1>(sorted_shape, {sorted_strides});
}

// A complex gradient is summed as two real ones: the real parts and the imaginary parts, each with
// a stride of 2.
void sum_gradient(Call& call, const Lookup& lookup, const ConstView& upstream, const View& grad) {
  const int parts = is_complex(grad.dtype) ? 2 : 1;
  const DType real = grad.dtype == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64;
  Axes lines;
  Axes list;
  for_each_result_axis(lookup, upstream, [&](int64_t size, auto steps, bool in_list) {
    steps[kResult] *= parts;
    steps[kTable] *= parts;
    (in_list ? list : lines).add(size, steps);
  });
  LookupBackwardProblem problem{
      .upstream = memory_of(upstream),
      .grad = memory_of(grad),
      .dtype = parts == 2 ? real : grad.dtype,
      .lines = lines.fold(),
      .list = list.fold(),
      .whole_grad = in_memory_order(grad.shape, scaled(grad.strides, parts)),
      .shares_ids = !lookup.per_element,
      .ascends = lookup.ascends,
      .padding = lookup.padding,
      .axis = id_axis(call, lookup, parts)};
  call.run(&Backend::lookup_backward, problem);
  if (parts == 1) return;
  const bool has_terms = element_count(upstream.shape) > 0;
  problem.upstream = problem.upstream.plus_bytes(has_terms ? dtype_size(real) : 0);
  problem.grad = problem.grad.plus_bytes(dtype_size(real));
  call.run(&Backend::lookup_backward, problem);
}

}  // namespace

Dims Lookup::result_shape(const Call& call) const {
  if (per_element) return ids.shape;
  const int rank = table.rank() - num_axes + ids.rank();
  if (rank > kMaxRank) {
    call.fail(
        ids_name, text(ids.shape),
        text(ids_name, " has shape ", ids.shape, " and ", table_name, " has shape ", table.shape,
             ", so the result would have ", rank, " axes; at most ", kMaxRank, " are supported."));
  }
  Dims shape = part_of(table.shape, 0, axis);
  for (const int64_t size : ids.shape) shape.push_back(size);
  for (int rest = axis + num_axes; rest < table.rank(); ++rest) shape.push_back(table.shape[rest]);
  return shape;
}

void run_lookup(Call& call, const Lookup& lookup, const View& out) {
  if (element_count(out.shape) == 0) {
    only_check_ids(call, lookup);
    return call.finish();
  }
  const int bytes = dtype_size(out.dtype);
  Axes axes;
  for_each_result_axis(lookup, out, [&](int64_t size, auto steps, bool /*in_list*/) {
    steps[kResult] *= bytes;
    steps[kTable] *= bytes;
    axes.add(size, steps);
  });
  // The result for a bad id has every bit set, which is NaN as a float and -1 as an integer.
  LookupProblem problem{.table = memory_of(lookup.table).as<const char>(),
                        .out = memory_of(out).as<char>(),
                        .items = axes.fold(),
                        .item_bytes = bytes,
                        .filler = static_cast<uint8_t>(out.dtype == DType::kBool ? 1 : 0xFF),
                        .axis = id_axis(call, lookup, bytes)};
  absorb_last_axis(problem);
  call.run(&Backend::lookup, problem);
  call.finish();
}

void run_lookup_backward(Call& call, const Lookup& lookup, const ConstView& upstream,
                         const View& grad) {
  call.never_wait();
  if (element_count(grad.shape) == 0) {
    only_check_ids(call, lookup);
  } else {
    sum_gradient(call, lookup, upstream, grad);
  }
  call.finish();
}

View lookup_output(const Call& call, const View& given, const Dims& shape, const Named& table,
                   const Named& ids) {
  const View out = call.output("out", given, table.view->dtype, shape);
  call.check_apart("out", out, {table, ids});
  return out;
}

void check_gradients(const Call& call, const ConstView& upstream, const View& grad,
                     const Named& ids) {
  call.check_view("upstream", upstream);
  call.check_view("grad", grad);
  if (!is_float(grad.dtype) && !is_complex(grad.dtype)) {
    call.fail<TypeError>("grad", text(grad.dtype),
                         text("grad is ", grad.dtype,
                              ", but must be float32, float16, bfloat16, float64 or complex."));
  }
  call.check_dtype("upstream", upstream, grad.dtype);
  call.check_apart("grad", grad, {{"upstream", upstream}, ids});
}

void check_not_uint8(const Call& call, const char* name, const ConstView& ids) {
  if (ids.dtype != DType::kUInt8) return;
  call.fail<TypeError>(name, text(ids.dtype),
                       text(name,
                            " is uint8, which could be a mask or positions. For a mask, convert it "
                            "to bool and call index, or call masked_select. For positions, convert "
                            "it to int32 or int64."));
}

void raise_outside_axis(const Fault& fault) {
  const bool negative = fault.value < 0 && !is_unsigned(fault.site.dtype);
  raise_id_error(fault,
                 text("the range [0, ", fault.site.bound, ") of input's axis ", fault.detail),
                 negative ? "Negative ids do not count from the end here." : "");
}

}  // namespace logitkit
