#include "ops/topk.h"

#include "core/text.h"
#include "logitkit/topk.h"
#include "ops/axis.h"
#include "ops/id_error.h"
#include "problems/topk.h"

namespace logitkit {
namespace {

void raise_bad_index(const Fault& fault) {
  raise_id_error(fault, text("the axis's range [0, ", fault.site.bound, ")"),
                 "Pass the indices that the forward call wrote.");
}

// `view` with an axis of size 1 inserted.
ConstView with_axis_at(const ConstView& view, int axis) {
  ConstView result = reshaped(view, {}, {});
  for (int i = 0; i <= view.rank(); ++i) {
    const int from = i < axis ? i : i - 1;
    result.shape.push_back(i == axis ? 1 : view.shape[from]);
    result.strides.push_back(i == axis ? 0 : view.strides[from]);
  }
  return result;
}

}  // namespace

void run_topk(const Call& call, const ConstView& input, const std::optional<View>& values,
              const View& indices, int axis) {
  const TopkProblem problem{
      .size = input.shape[axis],
      .k = indices.shape[axis],
      .input = along_axis(input, axis),
      .values = values ? along_axis(*values, axis) : AxisTensor<void>{},
      .indices = along_axis_as<int64_t>(indices, axis),
      .rows = fold_layout<TopkProblem::kOperands>(
          without_axis(input.shape, axis),
          {without_axis(input.strides, axis), values ? without_axis(values->strides, axis) : Dims{},
           without_axis(indices.strides, axis)})};
  if (problem.k == 0 || problem.rows.count == 0) return;
  call.run(&Backend::topk, problem);
}

void topk(Context& context, const ConstView& input, int64_t k, const View& values,
          const View& indices, int dim) {
  const Call call(context, "topk");
  call.check_view("input", input);
  call.check_float("input", input);
  const int axis = call.check_axis("input", input, dim);
  Dims shape = with_an_axis(input).shape;
  if (k < 0 || k > shape[axis]) {
    call.fail("k", k,
              text("k is ", k, ", but axis ", axis, " of input ", input.shape, " has ", shape[axis],
                   " elements, so it must be in [0, ", shape[axis], "]."));
  }
  shape[axis] = k;
  if (input.rank() == 0 && k == 1) shape = {};
  const View top = call.output("values", values, input.dtype, shape);
  const View places = call.output("indices", indices, DType::kInt64, shape);
  call.check_apart("values", top, {{"input", input}, {"indices", places}});
  call.check_apart("indices", places, {{"input", input}});
  run_topk(call, with_an_axis(input), with_an_axis(top), with_an_axis(places), axis);
}

void topk_backward(Context& context, const ConstView& indices, const ConstView& upstream,
                   const View& grad, int dim) {
  Call call(context, "topk_backward");
  call.never_wait();
  call.check_view("grad", grad);
  call.check_float("grad", grad);
  const int axis = call.check_axis("grad", grad, dim);
  const View out = with_an_axis(grad);
  Dims shape = out.shape;
  const bool has_axis = indices.rank() == shape.size();
  if (has_axis) shape[axis] = indices.shape[axis];
  call.check_tensor("indices", indices, DType::kInt64,
                    has_axis ? shape : without_axis(shape, axis));
  call.check_tensor("upstream", upstream, grad.dtype, indices.shape);
  call.check_apart("grad", grad, {{"indices", indices}, {"upstream", upstream}});

  const ConstView picks = has_axis ? indices : with_axis_at(indices, axis);
  Dims row_strides = out.strides;
  row_strides[axis] = 0;
  const TopkBackwardProblem problem{
      .size = out.shape[axis],
      .indices = memory_of(indices).as<const int64_t>(),
      .upstream = memory_of(upstream),
      .grad = along_axis(out, axis),
      .whole_grad = fold_layout<1>(out.shape, {out.strides}),
      .picks = fold_layout<TopkBackwardProblem::kOperands>(
          picks.shape, {picks.strides, (has_axis ? upstream : with_axis_at(upstream, axis)).strides,
                        row_strides}),
      .faults = call.fault_sink("indices", indices,
                                {.raise = raise_bad_index, .bound = out.shape[axis]})};
  call.run(&Backend::topk_backward, problem);
  call.finish();
}

}  // namespace logitkit
