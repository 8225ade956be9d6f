// The arguments that the losses share with their fused forms.
#pragma once

#include "invocation.h"
#include "logitkit/cross_entropy.h"
#include "logitkit/token_logprobs.h"

namespace logitkit::python {

// Reads all of the loss's options but `dim`.
CrossEntropyOptions read_loss_options(Invocation& call);

// The statistics that forward saved, if it saved any, as a dense array.
std::optional<ConstView> saved_stats(Invocation& call);

TokenLogprobsOptions read_logprobs_options(Invocation& call);
TokenLogprobs logprobs_outputs(Invocation& call);
TokenLogprobsUpstream read_logprobs_upstream(Invocation& call);

}  // namespace logitkit::python
