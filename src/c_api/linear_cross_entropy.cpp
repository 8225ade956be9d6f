#include "logitkit/linear_cross_entropy.h"

#include "c_api/cross_entropy.h"
#include "c_api/linear.h"
#include "c_api/token_logprobs.h"
#include "core/device_types.h"

using namespace logitkit;
using namespace logitkit::c_api;

namespace {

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
                          token_logprobs_results(c, logprobs, entropy, options),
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
        c.view("ids", ids),
        token_logprobs_upstream(c, logprobs_upstream, entropy_upstream, options),
        linear_grads(c, grads), token_logprobs_options(c, options), Linear(c, linear).options());
  });
}
