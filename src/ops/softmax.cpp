#include "ops/softmax.h"

#include "logitkit/softmax.h"
#include "ops/axis.h"
#include "problems/softmax.h"

namespace logitkit {
namespace {

// The upstream gradient or the output.
template <class Void>
struct Operand {
  AxisTensor<Void> along;
  Dims row_strides;
};

// `view` has the input's shape, or if `reduced` one value for each row.
template <class Void>
Operand<Void> operand(const BasicView<Void>& view, const ConstView& input, int axis, bool reduced) {
  if (reduced) return {{memory_of(view), view.dtype, 0}, strides_of_rows(view, input, axis)};
  return {along_axis(with_an_axis(view), axis), without_axis(view.strides, axis)};
}

void run(const Call& call, SoftmaxKind kind, const ConstView& input, int axis,
         const Operand<const void>& upstream, const Operand<void>& out) {
  const SoftmaxProblem problem{
      .kind = kind,
      .size = input.shape[axis],
      .axis_is_inner = is_inner_axis(input, axis),
      .input = along_axis(input, axis),
      .upstream = upstream.along,
      .out = out.along,
      .rows = fold_layout<SoftmaxProblem::kOperands>(
          without_axis(input.shape, axis),
          {without_axis(input.strides, axis), upstream.row_strides, out.row_strides})};
  if (problem.rows.count == 0 || (problem.size == 0 && problem.writes_elements())) return;
  call.run(&Backend::softmax, problem);
}

void softmax_call(Context& context, const char* op, SoftmaxKind kind, const ConstView& input,
                  const std::optional<ConstView>& upstream, const View& given, int dim) {
  const Call call(context, op);
  call.check_view("input", input);
  call.check_float("input", input);
  const int axis = call.check_axis("input", input, dim);
  const ConstView rows = with_an_axis(input);
  const bool upstream_is_reduced = kind == SoftmaxKind::kLogSumExpBackward;
  if (upstream && upstream_is_reduced) {
    check_reduced(call, "upstream", *upstream, input.dtype, rows.shape, axis);
  } else if (upstream) {
    call.check_tensor("upstream", *upstream, input.dtype, input.shape);
  }
  const char* name = upstream ? "grad" : "out";
  const bool reduces = kind == SoftmaxKind::kLogSumExp;
  const View out = reduces ? reduced_output(call, name, given, input.dtype, input, axis)
                           : call.output_like(name, given, input);
  call.check_apart(name, out, {{"input", input}, {"upstream", upstream}});
  run(call, kind, rows, axis,
      upstream ? operand(*upstream, rows, axis, upstream_is_reduced) : Operand<const void>{},
      operand(out, rows, axis, reduces));
}

}  // namespace

Memory<const double> row_normalizers(const Call& call, const ConstView& logits) {
  const int axis = logits.rank() - 1;
  Dims shape = logits.shape;
  shape[axis] = 2;
  const auto normalizers = call.runtime().workspace.reserve<double>(element_count(shape));
  run(call, SoftmaxKind::kNormalizers, logits, axis, {},
      {{normalizers, DType::kFloat64, 0}, without_axis(contiguous_strides(shape), axis)});
  return normalizers;
}

void softmax(Context& context, const ConstView& input, const View& out, int dim) {
  softmax_call(context, "softmax", SoftmaxKind::kSoftmax, input, {}, out, dim);
}

void log_softmax(Context& context, const ConstView& input, const View& out, int dim) {
  softmax_call(context, "log_softmax", SoftmaxKind::kLogSoftmax, input, {}, out, dim);
}

void logsumexp(Context& context, const ConstView& input, const View& out, int dim) {
  softmax_call(context, "logsumexp", SoftmaxKind::kLogSumExp, input, {}, out, dim);
}

void softmax_backward(Context& context, const ConstView& input, const ConstView& upstream,
                      const View& grad, int dim) {
  softmax_call(context, "softmax_backward", SoftmaxKind::kSoftmaxBackward, input, upstream, grad,
               dim);
}

void log_softmax_backward(Context& context, const ConstView& input, const ConstView& upstream,
                          const View& grad, int dim) {
  softmax_call(context, "log_softmax_backward", SoftmaxKind::kLogSoftmaxBackward, input, upstream,
               grad, dim);
}

void logsumexp_backward(Context& context, const ConstView& input, const ConstView& upstream,
                        const View& grad, int dim) {
  softmax_call(context, "logsumexp_backward", SoftmaxKind::kLogSumExpBackward, input, upstream,
               grad, dim);
}

}  // namespace logitkit
