#pragma once

#include "c_api/entry.h"
#include "logitkit/token_logprobs.h"

namespace logitkit::c_api {

TokenLogprobsOptions token_logprobs_options(const Entry& c, const lk_token_logprobs_options* given);

TokenLogprobsUpstream token_logprobs_upstream(const Entry& c, const lk_number* logprobs,
                                              const lk_number* entropy);

}  // namespace logitkit::c_api
