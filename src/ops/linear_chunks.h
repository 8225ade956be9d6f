// The fused head's loop over chunks of tokens, for every device, operator and binding.
#pragma once

#include <functional>
#include <optional>

#include "ops/linear_head.h"
#include "problems/linear_cross_entropy.h"
#include "problems/token_logprobs.h"

namespace logitkit {

struct Chunk {
  // The whole call's problem, with its tensors replaced by the chunk's buffers. Any gradient is to
  // overwrite the logits.
  TokenLogprobsProblem rows;
  Memory<const int64_t> positions;  // Of each row, in the whole call.
  ConstView teacher_logits;         // If there is a teacher.
};

struct ChunkedCall {
  const LinearHead& head;
  // Says which tokens count, and where their results go. Its logits do not exist.
  const TokenLogprobsProblem& whole;
  std::function<void(const Chunk&)> score;
  std::optional<TokenStats> stats{};
  const LinearHead* teacher = nullptr;  // A second head for the same tokens, with no gradient.
  int64_t score_bytes_per_row = 0;      // The workspace that `score` takes.
};

// Computes the checked heads' logits a chunk at a time, scores each, and finishes the call.
void run_in_chunks(Call& call, const ChunkedCall& work);

// Turns a problem with a reduction into one that writes each position's loss to the dense `losses`,
// and scales its gradient as the reduction does. TokenChoice has written `totals`.
void leave_unreduced(CrossEntropyProblem& tokens, Memory<void> losses, Memory<TokenTotals> totals);

}  // namespace logitkit
