// The arguments that every function with a fused head takes.
#pragma once

#include "c_api/entry.h"
#include "logitkit/linear_cross_entropy.h"

namespace logitkit::c_api {

// The result points into `view` and `memory`.
template <class CView, class Void>
CView borrowed(const BasicView<Void>& view, lk_metal_memory& memory) {
  memory = {const_cast<void*>(view.data), view.offset};
  return {.data = view.device.type == DeviceType::kMetal ? &memory : view.data,
          .dtype = static_cast<lk_dtype>(view.dtype),
          .rank = view.rank(),
          .shape = view.shape.begin(),
          .strides = view.strides.begin(),
          .device = {static_cast<lk_device_type>(view.device.type), view.device.index}};
}

// Converts a call's lk_linear_options, and presents their two callbacks as a Matmul.
class Linear : public Matmul {
 public:
  Linear(const Entry& c, const lk_linear_options* given)
      : entry_(c), given_(c.sized("linear", given, {})) {
    if ((given_.supports == nullptr) != (given_.multiply == nullptr)) {
      c.fail("linear", {}, "needs both supports and multiply, or neither.");
    }
  }

  LinearOptions options() {
    LinearOptions result{.linear_bias = entry_.optional_view("linear_bias", given_.linear_bias),
                         .workspace_bytes = optional_value(given_.workspace_bytes),
                         .matmul = given_.multiply == nullptr ? nullptr : this};
    if (given_.logits_dtype != nullptr) {
      result.logits_dtype = entry_.dtype("logits_dtype", *given_.logits_dtype);
    }
    return result;
  }

  bool supports(DType operands, DType out) const override {
    return given_.supports(given_.user_data, static_cast<lk_dtype>(operands),
                           static_cast<lk_dtype>(out));
  }

  void multiply(const Product& product) override {
    lk_metal_memory memory[3];
    const lk_product described{borrowed<lk_const_view>(product.a, memory[0]),
                               borrowed<lk_const_view>(product.b, memory[1]),
                               borrowed<lk_view>(product.out, memory[2]), product.stream,
                               product.accumulate};
    if (const int32_t result = given_.multiply(given_.user_data, &described); result != 0) {
      entry_.fail<DeviceError>("multiply", int64_t{result}, text("returned ", result, "."));
    }
  }

 private:
  const Entry& entry_;
  lk_linear_options given_;
};

inline LinearGrads linear_grads(const Entry& c, const lk_linear_grads* given) {
  const lk_linear_grads& grads = c.required("grads", given);
  return {.input = c.optional_view("grads.input", grads.input),
          .linear_weight = c.optional_view("grads.linear_weight", grads.linear_weight),
          .linear_bias = c.optional_view("grads.linear_bias", grads.linear_bias)};
}

}  // namespace logitkit::c_api
