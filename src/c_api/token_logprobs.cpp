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
          .ignore_index = o.ignore_index};
}

TokenLogprobsUpstream c_api::token_logprobs_upstream(const Entry& c, const lk_number* logprobs,
                                                     const lk_number* entropy) {
  return {.logprobs = c.optional_number("logprobs_upstream", logprobs).value_or(1.0),
          .entropy = c.optional_number("entropy_upstream", entropy)};
}

void lk_token_logprobs_options_init(lk_token_logprobs_options* options, size_t size) {
  initialize(options, size, defaults());
}

lk_status lk_token_logprobs(lk_context* context, const lk_const_view* logits,
                            const lk_const_view* ids, const lk_view* logprobs,
                            const lk_view* entropy, const lk_token_logprobs_options* options) {
  return enter("token_logprobs", [&](const Entry& c) {
    token_logprobs(c.context(context), c.view("logits", logits), c.view("ids", ids),
                   {c.view("logprobs", logprobs), c.optional_view("entropy", entropy)},
                   token_logprobs_options(c, options));
  });
}

lk_status lk_token_logprobs_backward(lk_context* context, const lk_const_view* logits,
                                     const lk_const_view* ids, const lk_number* logprobs_upstream,
                                     const lk_number* entropy_upstream, const lk_view* grad,
                                     const lk_token_logprobs_options* options) {
  return enter("token_logprobs_backward", [&](const Entry& c) {
    token_logprobs_backward(c.context(context), c.view("logits", logits), c.view("ids", ids),
                            token_logprobs_upstream(c, logprobs_upstream, entropy_upstream),
                            c.view("grad", grad), token_logprobs_options(c, options));
  });
}
