#include "logitkit/linear_cross_entropy.h"

#include "c_api/cross_entropy.h"
#include "c_api/token_logprobs.h"
#include "core/device_types.h"

using namespace logitkit;
using namespace logitkit::c_api;

namespace {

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

LinearGrads linear_grads(const Entry& c, const lk_linear_grads* given) {
  const lk_linear_grads& grads = c.required("grads", given);
  return {.input = c.optional_view("grads.input", grads.input),
          .linear_weight = c.optional_view("grads.linear_weight", grads.linear_weight),
          .linear_bias = c.optional_view("grads.linear_bias", grads.linear_bias)};
}

std::optional<TokenStats> token_stats(const Entry& c, const lk_token_stats* given) {
  if (given == nullptr) return {};
  return TokenStats{.counted = c.view("stats.counted", &given->counted),
                    .correct = c.view("stats.correct", &given->correct),
                    .entropy = c.view("stats.entropy", &given->entropy)};
}

}  // namespace

bool lk_has_builtin_matmul(lk_device_type device) {
  bool found = false;
  enter("has_builtin_matmul", [&](const Entry& c) {
    found = has_builtin_matmul(c.choice("device", device, kLastDeviceType));
  });
  return found;
}

void lk_linear_options_init(lk_linear_options* options, size_t size) {
  initialize(options, size, {});
}

lk_status lk_linear_cross_entropy(lk_context* context, const lk_const_view* input,
                                  const lk_const_view* linear_weight, const lk_const_view* target,
                                  const lk_view* loss, const lk_cross_entropy_options* options,
                                  const lk_linear_options* linear, const lk_token_stats* stats) {
  return enter("linear_cross_entropy", [&](const Entry& c) {
    linear_cross_entropy(c.context(context), c.view("input", input),
                         c.view("linear_weight", linear_weight), c.view("target", target),
                         c.view("loss", loss), cross_entropy_options(c, options),
                         Linear(c, linear).options(), token_stats(c, stats));
  });
}

lk_status lk_linear_cross_entropy_with_grad(
    lk_context* context, const lk_const_view* input, const lk_const_view* linear_weight,
    const lk_const_view* target, const lk_view* loss, const lk_linear_grads* grads,
    const lk_cross_entropy_options* options, const lk_linear_options* linear,
    const lk_number* upstream, const lk_token_stats* stats) {
  return enter("linear_cross_entropy_with_grad", [&](const Entry& c) {
    linear_cross_entropy_with_grad(
        c.context(context), c.view("input", input), c.view("linear_weight", linear_weight),
        c.view("target", target), c.view("loss", loss), linear_grads(c, grads),
        cross_entropy_options(c, options), Linear(c, linear).options(),
        c.optional_number("upstream", upstream).value_or(1.0), token_stats(c, stats));
  });
}

lk_status lk_linear_token_logprobs(lk_context* context, const lk_const_view* input,
                                   const lk_const_view* linear_weight, const lk_const_view* ids,
                                   const lk_view* logprobs, const lk_view* entropy,
                                   const lk_token_logprobs_options* options,
                                   const lk_linear_options* linear) {
  return enter("linear_token_logprobs", [&](const Entry& c) {
    linear_token_logprobs(c.context(context), c.view("input", input),
                          c.view("linear_weight", linear_weight), c.view("ids", ids),
                          {c.view("logprobs", logprobs), c.optional_view("entropy", entropy)},
                          token_logprobs_options(c, options), Linear(c, linear).options());
  });
}

lk_status lk_linear_token_logprobs_backward(
    lk_context* context, const lk_const_view* input, const lk_const_view* linear_weight,
    const lk_const_view* ids, const lk_number* logprobs_upstream, const lk_number* entropy_upstream,
    const lk_linear_grads* grads, const lk_token_logprobs_options* options,
    const lk_linear_options* linear) {
  return enter("linear_token_logprobs_backward", [&](const Entry& c) {
    linear_token_logprobs_backward(
        c.context(context), c.view("input", input), c.view("linear_weight", linear_weight),
        c.view("ids", ids), token_logprobs_upstream(c, logprobs_upstream, entropy_upstream),
        linear_grads(c, grads), token_logprobs_options(c, options), Linear(c, linear).options());
  });
}
