#include "ops/token_logprobs.h"

#include "core/text.h"
#include "ops/axis.h"
#include "ops/cross_entropy.h"
#include "ops/id_error.h"
#include "ops/id_lists.h"
#include "problems/linear_cross_entropy.h"

namespace logitkit {
namespace {

void logprobs_call(Call& call, TokenLogprobsRequest request, const TokenLogprobsOptions& options) {
  call.check_view("logits", request.logits);
  call.check_float("logits", request.logits);
  const Named logits{"logits", request.logits};
  check_token_logprobs(call, request, logits, options);
  std::vector<Named> inputs = request.inputs(options);
  inputs.insert(inputs.begin(), logits);
  call.check_all_apart(request.outputs(), inputs);
  if (ListedIds::are_needed(request, options)) {
    ListedIds lists(call, request, options);
    const TokenLogprobsProblem rows = plan_token_logprobs(call, request, options, lists.tokens());
    lists.mark();
    lists.score(rows.tokens);
  } else {
    run_token_logprobs(call, plan_token_logprobs(call, request, options));
  }
  call.finish();
}

}  // namespace

void raise_bad_token(const Fault& fault) {
  raise_id_error(fault, text("the vocabulary [0, ", fault.site.bound, ")"),
                 ignore_index_advice(fault, "ids"));
}

std::vector<Named> TokenLogprobsRequest::outputs() const {
  if (!results) return {{"grad", grad}};
  return {{"logprobs", results->logprobs},
          {"entropy", results->entropy},
          {"is_top1", results->is_top1},
          {"mean_logit", results->mean_logit},
          {"log_sum_sq_probs", results->log_sum_sq_probs}};
}

std::vector<Named> TokenLogprobsRequest::inputs(const TokenLogprobsOptions& options) const {
  std::vector<Named> all{{"ids", ids}, {"support", options.support}};
  if (results) return all;
  for (const auto& each : {std::optional(upstream.logprobs), upstream.entropy, upstream.mean_logit,
                           upstream.log_sum_sq_probs}) {
    all.emplace_back("upstream", tensor_in(each.value_or(0.0)));
  }
  return all;
}

void check_ids_of_rows(const Call& call, const Named& ids, const Named& rows, IdsPerRow count) {
  const Dims positions = positions_of(call, rows);
  call.check_view(ids.name, *ids.view);
  call.check_integer(ids.name, *ids.view);
  const Dims& shape = ids.view->shape;
  if (count != IdsPerRow::kList && shape == positions) return;
  if (count != IdsPerRow::kOne && shape.size() == positions.size() + 1 &&
      without_axis(shape, positions.size()) == positions) {
    return;
  }
  constexpr const char* kNeeds[] = {": one id for each row.",
                                    " for one id a row, or one more axis for several.",
                                    " and one more axis, for the ids of each row."};
  call.fail(ids.name, text(shape),
            text(ids.name, " has shape ", shape, ", but ", rows.name, " ", rows.view->shape,
                 " needs ", positions, kNeeds[static_cast<int>(count)]));
}

void check_token_logprobs(const Call& call, TokenLogprobsRequest& request, const Named& rows,
                          const TokenLogprobsOptions& options) {
  check_factor(call, "temperature", options.temperature);
  check_ids_of_rows(call, {"ids", request.ids}, rows, IdsPerRow::kOneOrList);
  if (options.support)
    check_ids_of_rows(call, {"support", options.support}, rows, IdsPerRow::kList);
  if (request.grad) request.grad = call.output_like("grad", *request.grad, request.logits);
  if (!request.results) {
    for (const Named& input : request.inputs(options)) {
      if (input.view) call.check_view_anywhere(input.name, *input.view);
    }
    return;
  }
  TokenLogprobs& results = *request.results;
  const DType real = real_dtype(request.logits.dtype);
  results.logprobs = call.float_output("logprobs", results.logprobs, real, request.ids.shape);
  if (results.is_top1)
    results.is_top1 = call.flag_output("is_top1", *results.is_top1, request.ids.shape);
  const auto state_summary = [&](const char* name, std::optional<View>& result) {
    if (result) result = call.float_output(name, *result, real, positions_of(call, rows));
  };
  state_summary("entropy", results.entropy);
  state_summary("mean_logit", results.mean_logit);
  state_summary("log_sum_sq_probs", results.log_sum_sq_probs);
}

TokenLogprobsProblem plan_token_logprobs(Call& call, const TokenLogprobsRequest& request,
                                         const TokenLogprobsOptions& options,
                                         const std::optional<ConstView>& listed_tokens) {
  const auto results = listed_tokens ? std::nullopt : request.results;
  const auto upstream = listed_tokens ? TokenLogprobsUpstream{} : request.upstream;
  const ConstView ids = listed_tokens.value_or(request.ids);
  const NumberOrView entropy_upstream = upstream.entropy.value_or(0.0);
  const View* entropy = results && results->entropy ? &*results->entropy : nullptr;
  TokenLogprobsProblem problem{
      .entropy_upstream = number_source(call, "upstream", entropy_upstream),
      .has_entropy_upstream = upstream.entropy.has_value()};
  if (entropy != nullptr) problem.entropy = {memory_of(*entropy), entropy->dtype, 0};
  problem.positions = fold_layout<TokenLogprobsProblem::kOperands>(
      ids.shape, {entropy != nullptr ? entropy->strides : Dims{},
                  upstream_strides(call, entropy_upstream, ids.shape)});

  CrossEntropyRequest as_loss{.input = request.logits,
                              .target = ids,
                              .loss = results ? std::optional(results->logprobs) : std::nullopt,
                              .grads = {request.grad},
                              .upstream = upstream.logprobs,
                              .input_name = "logits",
                              .target_name = "ids",
                              .raise_bad_id = raise_bad_token};
  CrossEntropyProblem& tokens = problem.tokens;
  tokens = plan_cross_entropy(call, as_loss,
                              {.dim = -1,
                               .ignore_index = listed_tokens ? kIgnoredToken : options.ignore_index,
                               .reduction = Reduction::kNone,
                               .logit_scale = options.logit_scale,
                               .softcap = options.softcap});
  tokens.negated = true;
  // ListedIds::mark reports a bad id, with its true position.
  if (listed_tokens) tokens.faults.block = call.backend().fault_blocks().plus(kDiscardedFaults);
  fold_temperature(call, options.temperature, tokens.logit_scale, tokens.softcap);
  return problem;
}

void run_token_logprobs(Call& call, const TokenLogprobsProblem& problem) {
  if (problem.entropy.data == nullptr && !problem.has_entropy_upstream) {
    call.run(&Backend::cross_entropy, problem.tokens);
  } else {
    call.run(&Backend::token_logprobs, problem);
  }
}

void token_logprobs(Context& context, const ConstView& logits, const ConstView& ids,
                    const TokenLogprobs& results, const TokenLogprobsOptions& options) {
  Call call(context, "token_logprobs");
  logprobs_call(call, {logits, ids, results}, options);
}

void token_logprobs_backward(Context& context, const ConstView& logits, const ConstView& ids,
                             const TokenLogprobsUpstream& upstream, const View& grad,
                             const TokenLogprobsOptions& options) {
  Call call(context, "token_logprobs_backward");
  call.never_wait();
  logprobs_call(call, {logits, ids, {}, upstream, grad}, options);
}

}  // namespace logitkit
