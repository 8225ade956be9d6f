// The internal form of token_logprobs, for the fused head.
#pragma once

#include <optional>
#include <vector>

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

  // Its tensors other than the logits, for the check that no output overlaps another.
  std::vector<Named> outputs() const;
  std::vector<Named> inputs(const TokenLogprobsOptions& options) const;
};

void raise_bad_token(const Fault& fault);

// Whether a tensor of ids has an axis more than the positions, along which it lists several.
enum class IdsPerRow : uint8_t { kOne, kOneOrList, kList };

// Requires integer ids for each row of `rows`, which has been checked.
void check_ids_of_rows(const Call& call, const Named& ids, const Named& rows, IdsPerRow count);

// Checks the ids against `rows`, which has the logits' positions, and replaces the request's
// placeholders with new memory.
void check_token_logprobs(const Call& call, TokenLogprobsRequest& request, const Named& rows,
                          const TokenLogprobsOptions& options);

// The kernel's problem for a checked request with one id a position. `listed_tokens` is
// ListedIds::tokens, and then stands in for the ids. That problem has no results.
TokenLogprobsProblem plan_token_logprobs(Call& call, const TokenLogprobsRequest& request,
                                         const TokenLogprobsOptions& options,
                                         const std::optional<ConstView>& listed_tokens = {});

void run_token_logprobs(Call& call, const TokenLogprobsProblem& problem);

}  // namespace logitkit
