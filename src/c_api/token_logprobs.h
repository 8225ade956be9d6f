#pragma once

#include "c_api/entry.h"
#include "logitkit/token_logprobs.h"

namespace logitkit::c_api {

TokenLogprobsOptions token_logprobs_options(const Entry& c, const lk_token_logprobs_options* given);

TokenLogprobs token_logprobs_results(const Entry& c, const lk_view* logprobs,
                                     const lk_view* entropy,
                                     const lk_token_logprobs_options* options);

TokenLogprobsUpstream token_logprobs_upstream(const Entry& c, const lk_number* logprobs,
                                              const lk_number* entropy,
                                              const lk_token_logprobs_options* options);

}  // namespace logitkit::c_api
