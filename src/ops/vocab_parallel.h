// Cross-entropy over a vocabulary that is sharded across ranks. Each rank scans its own classes,
// and the ranks exchange only row statistics, through an all-gather that the binding provides.
#pragma once

#include <functional>

#include "ops/cross_entropy.h"

namespace logitkit {

struct VocabularyShard {
  VocabularySlice slice;
  int num_ranks;
  // Fills all[r] with rank r's `own`, in the order of the context's stream. Both are dense.
  std::function<void(const ConstView& own, const View& all)> all_gather;
};

// Runs a problem that was planned with `shard.slice`, which every rank must do at the same time.
// Unless checks are deferred, a bad id throws before the exchange.
void run_vocab_parallel(Call& call, const VocabularyShard& shard, CrossEntropyProblem problem);

// Checks, runs and finishes a request. One without a loss is a backward call, which reads the
// statistics that the forward call saved and exchanges nothing.
void vocab_parallel_call(Context& context, const char* op, const VocabularyShard& shard,
                         CrossEntropyRequest request, const CrossEntropyOptions& options);

}  // namespace logitkit
