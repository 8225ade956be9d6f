// The fused head's loss and log-probabilities. Each call is planned as the unfused operator on a
// view that has only the logits' shape and dtype, which checks the options and the targets.
// run_in_chunks then computes the logits a chunk at a time.
#include "ops/linear_cross_entropy.h"

#include <vector>

#include "core/text.h"
#include "ops/cross_entropy.h"
#include "ops/id_lists.h"
#include "ops/linear_chunks.h"
#include "ops/token_logprobs.h"

namespace logitkit {
namespace {

TokenStats state_stats(const Call& call, const TokenStats& given, DType logits) {
  return {call.output("counted", given.counted, DType::kInt64, {}),
          call.output("correct", given.correct, DType::kInt64, {}),
          call.float_output("entropy", given.entropy, real_dtype(logits), {})};
}

// `outputs` and `inputs` list the call's tensors other than those in `head`.
void check_no_overlap(const Call& call, const LinearHead& head, std::vector<Named> outputs,
                      std::vector<Named> inputs) {
  list_tensors(head, outputs, inputs);
  call.check_all_apart(outputs, inputs);
}

void score_loss(Call& call, const LinearCrossEntropyRequest& request, TokenLogprobsProblem chunk) {
  const CrossEntropyProblem tokens = chunk.tokens;
  if (request.head.shard != nullptr) return run_vocab_parallel(call, *request.head.shard, tokens);
  if (request.stats) {
    chunk.tokens.loss.data = nullptr;
    chunk.tokens.grad.data = nullptr;
    run_token_logprobs(call, chunk);
  }
  call.run(&Backend::cross_entropy, tokens);
}

void logprobs_call(Context& context, const char* op, LinearHead head, TokenLogprobsRequest request,
                   const TokenLogprobsOptions& options) {
  Call call(context, op);
  request.logits = check_head(call, head);
  check_token_logprobs(call, request, {"input", head.input}, options);
  check_no_overlap(call, head, request.outputs(), request.inputs(options));
  if (!ListedIds::are_needed(request, options)) {
    return run_in_chunks(call, {head, plan_token_logprobs(call, request, options),
                                [&](const Chunk& chunk) { run_token_logprobs(call, chunk.rows); }});
  }
  ListedIds lists(call, request, options);
  const TokenLogprobsProblem whole = plan_token_logprobs(call, request, options, lists.tokens());
  lists.mark();
  run_in_chunks(
      call, {.head = head,
             .whole = whole,
             .score = [&](const Chunk& chunk) { lists.score(chunk.rows.tokens, chunk.positions); },
             .score_bytes_per_row = lists.bytes_per_row()});
}

}  // namespace

void linear_cross_entropy_call(Context& context, const char* op, LinearCrossEntropyRequest request,
                               const CrossEntropyOptions& options) {
  Call call(context, op);
  LinearHead& head = request.head;
  const ConstView logits = check_head(call, head);
  check_ids_of_rows(call, {"target", request.target}, {"input", head.input}, IdsPerRow::kOne);
  if (options.dim) {
    call.fail("dim", int64_t{*options.dim},
              text("dim is ", *options.dim,
                   ", but the classes are always the rows of linear_weight. Leave it out."));
  }
  CrossEntropyOptions on_last_axis = options;
  on_last_axis.dim = -1;
  CrossEntropyRequest unfused{.input = logits,
                              .target = request.target,
                              .loss = request.loss,
                              .upstream = request.upstream,
                              .input_name = "linear_weight",
                              .slice = head.shard != nullptr ? &head.shard->slice : nullptr};
  const TokenLogprobsProblem problem{.tokens = plan_cross_entropy(call, unfused, on_last_axis)};
  std::vector<Named> outputs = {{"loss", unfused.loss}};
  if (auto& stats = request.stats) {
    stats = state_stats(call, *stats, logits.dtype);
    outputs.insert(
        outputs.end(),
        {{"counted", stats->counted}, {"correct", stats->correct}, {"entropy", stats->entropy}});
  }
  check_no_overlap(call, head, outputs,
                   {{"target", request.target},
                    {"weight", options.weight},
                    {"upstream", tensor_in(request.upstream)},
                    {"normalizer", tensor_in(options.normalizer.value_or(0.0))}});
  run_in_chunks(call,
                {head, problem, [&](const Chunk& chunk) { score_loss(call, request, chunk.rows); },
                 request.stats});
}

void linear_cross_entropy(Context& context, const ConstView& input, const ConstView& linear_weight,
                          const ConstView& target, const View& loss,
                          const CrossEntropyOptions& options, const LinearOptions& linear,
                          const std::optional<TokenStats>& stats) {
  linear_cross_entropy_call(context, "linear_cross_entropy",
                            {{input, linear_weight, linear}, target, loss, 1.0, stats}, options);
}

void linear_cross_entropy_with_grad(Context& context, const ConstView& input,
                                    const ConstView& linear_weight, const ConstView& target,
                                    const View& loss, const LinearGrads& grads,
                                    const CrossEntropyOptions& options, const LinearOptions& linear,
                                    const NumberOrView& upstream,
                                    const std::optional<TokenStats>& stats) {
  linear_cross_entropy_call(context, "linear_cross_entropy_with_grad",
                            {{input, linear_weight, linear, grads}, target, loss, upstream, stats},
                            options);
}

void linear_token_logprobs(Context& context, const ConstView& input, const ConstView& linear_weight,
                           const ConstView& ids, const TokenLogprobs& results,
                           const TokenLogprobsOptions& options, const LinearOptions& linear) {
  logprobs_call(context, "linear_token_logprobs", {input, linear_weight, linear},
                {.ids = ids, .results = results}, options);
}

void linear_token_logprobs_backward(Context& context, const ConstView& input,
                                    const ConstView& linear_weight, const ConstView& ids,
                                    const TokenLogprobsUpstream& upstream, const LinearGrads& grads,
                                    const TokenLogprobsOptions& options,
                                    const LinearOptions& linear) {
  logprobs_call(context, "linear_token_logprobs_backward", {input, linear_weight, linear, grads},
                {.ids = ids, .upstream = upstream}, options);
}

}  // namespace logitkit
