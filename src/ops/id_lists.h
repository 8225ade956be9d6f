// token_logprobs with K ids a position, a support, or more than the entropy of each row.
#pragma once

#include <cstdint>

#include "ops/token_logprobs.h"
#include "problems/id_lists.h"

namespace logitkit {

class ListedIds {
 public:
  static bool are_needed(const TokenLogprobsRequest& request, const TokenLogprobsOptions& options);

  // For a request whose tensors have been checked. It only plans, and runs nothing.
  ListedIds(Call& call, const TokenLogprobsRequest& request, const TokenLogprobsOptions& options);

  // An id for each position that says whether it counts, once `mark` has run.
  ConstView tokens() const;
  // Reports any bad id, and writes the results of the positions that do not count.
  void mark();

  // The workspace that `score` takes for each row.
  int64_t bytes_per_row() const;
  // Writes the other results, or the gradient. `rows` is the plan for the ids `tokens()`, or a
  // chunk of it whose rows stand for `positions`.
  void score(const CrossEntropyProblem& rows, Memory<const int64_t> positions = nullptr) const;

 private:
  TokenLogprobsProblem problem_of_leads(const CrossEntropyProblem& rows,
                                        const IdListProblem& lists) const;

  Call& call_;
  const TokenLogprobsRequest& request_;
  const TokenLogprobsOptions& options_;
  Dims positions_;
  IdListProblem lists_{};
};

}  // namespace logitkit
