#include "head.h"

#include "core/device_types.h"
#include "interpreter_exit.h"
#include "torch.h"

namespace logitkit::python {
namespace {

nb::handle torch_head() {
  static nb::handle module;
  return imported(module, "logitkit._torch.head");
}

// Casts the head's tensors if autocast asks for it, and returns the Matmul that multiplies them.
nb::object prepare_matmul(Invocation& call, const HeadNames& names) {
  static nb::handle numpy_head;
  if (!call.has_tensors()) return imported(numpy_head, "logitkit._head").attr("NUMPY_MATMUL");
  if (const nb::handle autocast = call.object("autocast"); !autocast.is_none()) {
    for (const char* name : {names.input, names.weight, names.bias}) {
      const nb::handle tensor = call.object(name);
      if (tensor.is_none()) continue;
      call.replace(name, call_python(torch_head().attr("autocast_to"), tensor, autocast));
    }
  }
  const ConstView& input = call.input(names.input);
  return call_python(torch_head().attr("matmul_for"),
                     kDeviceTypes[static_cast<int>(input.device.type)].name,
                     loaded_torch()->dtypes[static_cast<int>(input.dtype)]);
}

}  // namespace

Head::Head(Invocation& call, const HeadNames& names)
    : matmul(prepare_matmul(call, names)),
      operands{.input = call.input(names.input),
               .weight = call.input(names.weight),
               .options = {.linear_bias = call.optional_input(names.bias),
                           .logits_dtype = call.dtype("logits_dtype"),
                           .workspace_bytes = call.optional<int64_t>("workspace_bytes"),
                           .matmul = &matmul},
               .names = names} {}

void Head::add_gradients(Invocation& call, const std::string& suffix) {
  const auto add = [&](const std::string& name, std::optional<View>& grad,
                       const OutputOptions& options = {}) {
    if (call.flag(name + suffix)) grad = call.output(name + "_grad", options);
  };
  OutputOptions of_weight;
  if (call.flag("half_weight_grad")) of_weight.dtype = operands.weight.dtype;
  add(operands.names.input, operands.grads.input);
  add(operands.names.weight, operands.grads.linear_weight, of_weight);
  add(operands.names.bias, operands.grads.linear_bias);
}

}  // namespace logitkit::python
