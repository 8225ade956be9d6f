#include "c_api/token_logprobs.h"

using namespace logitkit;
using namespace logitkit::c_api;

namespace {

lk_token_logprobs_options defaults() {
  const TokenLogprobsOptions options;
  return {.temperature = options.temperature,
          .logit_scale = options.logit_scale,
          .ignore_index = options.ignore_index};
}

}  // namespace

TokenLogprobsOptions c_api::token_logprobs_options(const Entry& c,
                                                   const lk_token_logprobs_options* given) {
  const lk_token_logprobs_options o = c.sized("options", given, defaults());
  return {.temperature = o.temperature,
          .logit_scale = o.logit_scale,
          .softcap = optional_value(o.softcap),
          .ignore_index = o.ignore_index,
          .support = c.optional_view("support", o.support)};
}

TokenLogprobs c_api::token_logprobs_results(const Entry& c, const lk_view* logprobs,
                                            const lk_view* entropy,
                                            const lk_token_logprobs_options* options) {
  const lk_token_logprobs_options o = c.sized("options", options, defaults());
  return {c.view("logprobs", logprobs), c.optional_view("entropy", entropy),
          c.optional_view("is_top1", o.is_top1), c.optional_view("mean_logit", o.mean_logit),
          c.optional_view("log_sum_sq_probs", o.log_sum_sq_probs)};
}

TokenLogprobsUpstream c_api::token_logprobs_upstream(const Entry& c, const lk_number* logprobs,
                                                     const lk_number* entropy,
                                                     const lk_token_logprobs_options* options) {
  const lk_token_logprobs_options o = c.sized("options", options, defaults());
  return {c.optional_number("logprobs_upstream", logprobs).value_or(1.0),
          c.optional_number("entropy_upstream", entropy),
          c.optional_number("mean_logit_upstream", o.mean_logit_upstream),
          c.optional_number("log_sum_sq_probs_upstream", o.log_sum_sq_probs_upstream)};
}

void lk_token_logprobs_options_init(lk_token_logprobs_options* options, size_t size) {
  initialize(options, size, defaults());
}

lk_status lk_token_logprobs(lk_context* context, const lk_const_view* logits,
                            const lk_const_view* ids, const lk_view* logprobs,
                            const lk_view* entropy, const lk_token_logprobs_options* options) {
  return enter("token_logprobs", [&](const Entry& c) {
    token_logprobs(c.context(context), c.view("logits", logits), c.view("ids", ids),
                   token_logprobs_results(c, logprobs, entropy, options),
                   token_logprobs_options(c, options));
  });
}

lk_status lk_token_logprobs_backward(lk_context* context, const lk_const_view* logits,
                                     const lk_const_view* ids, const lk_number* logprobs_upstream,
                                     const lk_number* entropy_upstream, const lk_view* grad,
                                     const lk_token_logprobs_options* options) {
  return enter("token_logprobs_backward", [&](const Entry& c) {
    token_logprobs_backward(
        c.context(context), c.view("logits", logits), c.view("ids", ids),
        token_logprobs_upstream(c, logprobs_upstream, entropy_upstream, options),
        c.view("grad", grad), token_logprobs_options(c, options));
  });
}
