// Every place of every draft is one row of a sampler's problem, and draws its token by itself. A
// second kernel then keeps each sequence's tokens up to the first that is not the draft's.
#include "ops/sample_planner.h"

namespace logitkit {

void verify_draft(Context& context, const ConstView& logits, const ConstView& draft_ids,
                  const View& tokens, const View& counts, const SampleOptions& options,
                  const std::optional<ConstView>& draft_probs) {
  Call call(context, "verify_draft");
  SamplePlanner planner(call, logits);
  planner.add_draft(draft_ids, draft_probs);
  planner.add_filters(options);
  planner.add_randomness(options, false);
  View outputs[] = {tokens, counts};
  const Layout<1> sequences = planner.add_draft_outputs(outputs[0], outputs[1]);
  DraftProblem problem{planner.problem(), sequences, memory_of(outputs[1]).as<int64_t>()};
  if (sequences.count == 0) return;
  if (options.on_invalid == OnInvalid::kRaise) {
    problem.drawn.faults = call.fault_sink(
        "logits", logits, {.raise = raise_bad_place, .bound = problem.drawn.vocabulary});
  }
  call.run(&Backend::sample, problem.drawn);
  call.run(&Backend::finish_drafts, problem);
  call.finish();
}

}  // namespace logitkit
