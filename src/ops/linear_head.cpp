#include "ops/linear_head.h"

#include "core/text.h"
#include "ops/axis.h"

namespace logitkit {
namespace {

void check_operand(const Call& call, const char* name, const ConstView& operand,
                   const LinearHead& head) {
  call.check_view(name, operand);
  if (operand.dtype == head.input.dtype) return;
  call.fail<TypeError>(
      name, text(operand.dtype),
      text(name, " is ", operand.dtype, ", but ", head.names.input, " is ", head.input.dtype,
           ". Convert one of them, so that both have one dtype."));
}

void check_wide_or_same(const Call& call, const char* name, DType dtype, const LinearHead& head) {
  const DType input = head.input.dtype;
  if (dtype == input || dtype == real_dtype(input)) return;
  const std::string given = is_known(dtype) ? text(dtype) : text(static_cast<int>(dtype));
  call.fail<TypeError>(
      name, given,
      text(name, " is ", given, ", but ", head.names.input, " is ", input, ", so it must be ",
           input, input == real_dtype(input) ? "." : " or float32."));
}

}  // namespace

ConstView check_head(const Call& call, LinearHead& head) {
  const ConstView& input = head.input;
  const ConstView& weight = head.weight;
  const LinearOptions& options = head.options;
  const HeadNames& names = head.names;
  const auto state_gradient = [&](const char* name, std::optional<View>& grad,
                                  const ConstView& of) {
    if (!grad) return;
    grad = call.float_output(name, *grad, real_dtype(of.dtype), of.shape);
    check_wide_or_same(call, name, grad->dtype, head);
  };
  call.check_view(names.input, input);
  call.check_float(names.input, input);
  check_operand(call, names.weight, weight, head);
  const Dims positions = positions_of(call, {names.input, input});
  const int64_t hidden = input.shape[input.rank() - 1];
  if (weight.rank() != 2 || weight.shape[1] != hidden || weight.shape[0] == 0) {
    const bool flipped = weight.rank() == 2 && weight.shape[0] == hidden && weight.shape[1] > 0;
    call.fail(
        names.weight, text(weight.shape),
        text(names.weight, " has shape ", weight.shape, ", but ", names.input, " ", input.shape,
             " needs (V, ", hidden, "), with a row for each of at least one class.",
             flipped ? " Pass its transpose." : ""));
  }
  if (options.linear_bias) {
    check_operand(call, names.bias, *options.linear_bias, head);
    call.check_shape(names.bias, *options.linear_bias, {weight.shape[0]});
    state_gradient("linear_bias_grad", head.grads.linear_bias, *options.linear_bias);
  } else if (head.grads.linear_bias) {
    call.fail("linear_bias_grad", {},
              text("linear_bias_grad is asked for, but there is no ", names.bias, "."));
  }
  state_gradient("input_grad", head.grads.input, input);
  state_gradient("linear_weight_grad", head.grads.linear_weight, weight);
  check_wide_or_same(call, "logits_dtype", head.logits_dtype(), head);
  if (const auto bytes = options.workspace_bytes; bytes && *bytes <= 0) {
    call.fail("workspace_bytes", *bytes,
              text("workspace_bytes is ", *bytes, ", but must be above 0."));
  }

  ConstView logits =
      view_of(call.backend().fault_blocks(), head.logits_dtype(), positions, {}, input.device);
  logits.shape.push_back(weight.shape[0]);
  for (int axis = 0; axis < logits.rank(); ++axis) logits.strides.push_back(0);
  return logits;
}

void list_tensors(const LinearHead& head, std::vector<Named>& outputs, std::vector<Named>& inputs) {
  outputs.insert(outputs.end(), {{"input_grad", head.grads.input},
                                 {"linear_weight_grad", head.grads.linear_weight},
                                 {"linear_bias_grad", head.grads.linear_bias}});
  inputs.insert(inputs.end(), {{head.names.input, head.input},
                               {head.names.weight, head.weight},
                               {head.names.bias, head.options.linear_bias}});
}

}  // namespace logitkit
