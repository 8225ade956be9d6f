// The fused head's loop over chunks of tokens, for every device, operator and binding.
#pragma once

#include <optional>

#include "ops/call.h"
#include "ops/linear_cross_entropy.h"
#include "problems/token_logprobs.h"

namespace logitkit {

// Runs `problem`, a cross-entropy or log-probabilities, on the logits of the checked `head`, and
// finishes the call.
void run_in_chunks(Call& call, const LinearHead& head, const TokenLogprobsProblem& problem,
                   const std::optional<TokenStats>& stats);

}  // namespace logitkit
