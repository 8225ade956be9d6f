// The internal form of token_logprobs, for the fused head.
#pragma once

#include <optional>

#include "logitkit/token_logprobs.h"
#include "ops/call.h"
#include "problems/token_logprobs.h"

namespace logitkit {

// A forward call has `results`, and a backward call has `upstream`.
struct TokenLogprobsRequest {
  ConstView logits;
  ConstView ids;
  std::optional<TokenLogprobs> results{};
  TokenLogprobsUpstream upstream{};
  std::optional<View> grad{};
};

// Requires integer ids, one for each row of `rows`, which has been checked and has a last axis.
void check_ids_of_rows(const Call& call, const char* name, const ConstView& ids,
                       const char* rows_name, const ConstView& rows);

// Checks the request, replaces its placeholders with new memory, and returns the kernel's problem.
TokenLogprobsProblem plan_token_logprobs(Call& call, TokenLogprobsRequest& request,
                                         const TokenLogprobsOptions& options);

void run_token_logprobs(Call& call, const TokenLogprobsProblem& problem);

}  // namespace logitkit
