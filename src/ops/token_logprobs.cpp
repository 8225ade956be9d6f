#include "ops/token_logprobs.h"

#include "core/text.h"
#include "ops/cross_entropy.h"
#include "ops/id_error.h"

namespace logitkit {
namespace {

void raise_bad_token(const Fault& fault) {
  raise_id_error(fault, text("the vocabulary [0, ", fault.site.bound, ")"),
                 ignore_index_advice(fault, "ids"));
}

void state_outputs(const Call& call, TokenLogprobsRequest& request) {
  const Named logits{"logits", request.logits};
  const Named ids{"ids", request.ids};
  const auto state_result = [&](const char* name, View& result) {
    result = call.float_output(name, result, real_dtype(request.logits.dtype), request.ids.shape);
    call.check_apart(name, result, {logits, ids});
  };
  if (auto& results = request.results) {
    state_result("logprobs", results->logprobs);
    if (results->entropy) {
      state_result("entropy", *results->entropy);
      call.check_apart("entropy", *results->entropy, {{"logprobs", results->logprobs}});
    }
  }
  if (request.grad) {
    request.grad = call.output_like("grad", *request.grad, request.logits);
    call.check_apart(
        "grad", *request.grad,
        {logits, ids, {"upstream", tensor_in(request.upstream.entropy.value_or(0.0))}});
  }
}

}  // namespace

void check_ids_of_rows(const Call& call, const char* name, const ConstView& ids,
                       const char* rows_name, const ConstView& rows) {
  if (rows.rank() == 0) {
    call.fail(rows_name, text(rows.shape), text(rows_name, " has shape (), but needs an axis."));
  }
  call.check_view(name, ids);
  call.check_integer(name, ids);
  const Dims positions = without_axis(rows.shape, rows.rank() - 1);
  if (ids.shape != positions) {
    call.fail(name, text(ids.shape),
              text(name, " has shape ", ids.shape, ", but ", rows_name, " ", rows.shape, " needs ",
                   positions, ": one id for each row."));
  }
}

TokenLogprobsProblem plan_token_logprobs(Call& call, TokenLogprobsRequest& request,
                                         const TokenLogprobsOptions& options) {
  check_factor(call, "temperature", options.temperature);
  call.check_view("logits", request.logits);
  call.check_float("logits", request.logits);
  check_ids_of_rows(call, "ids", request.ids, "logits", request.logits);
  const NumberOrView entropy_upstream = request.upstream.entropy.value_or(0.0);
  const View* entropy =
      request.results && request.results->entropy ? &*request.results->entropy : nullptr;
  TokenLogprobsProblem problem{
      .entropy_upstream = number_source(call, "upstream", entropy_upstream),
      .has_entropy_upstream = request.upstream.entropy.has_value()};
  state_outputs(call, request);
  if (entropy != nullptr) problem.entropy = {memory_of(*entropy), entropy->dtype, 0};
  problem.positions = fold_layout<TokenLogprobsProblem::kOperands>(
      request.ids.shape, {entropy != nullptr ? entropy->strides : Dims{},
                          upstream_strides(call, entropy_upstream, request.ids.shape)});

  CrossEntropyRequest as_loss{
      .input = request.logits,
      .target = request.ids,
      .loss = request.results ? std::optional(request.results->logprobs) : std::nullopt,
      .grads = {request.grad},
      .upstream = request.upstream.logprobs,
      .input_name = "logits",
      .target_name = "ids",
      .raise_bad_id = raise_bad_token};
  CrossEntropyProblem& tokens = problem.tokens;
  tokens = plan_cross_entropy(call, as_loss,
                              {.dim = -1,
                               .ignore_index = options.ignore_index,
                               .reduction = Reduction::kNone,
                               .logit_scale = options.logit_scale,
                               .softcap = options.softcap});
  tokens.negated = true;
  // The temperature t folds into the scale s and the cap c: c tanh(s x / c) / t = (c / t) tanh((s /
  // t) x / (c / t)).
  tokens.logit_scale /= options.temperature;
  tokens.softcap /= options.temperature;
  check_factor(call, "logit_scale / temperature", tokens.logit_scale);
  if (tokens.softcap != 0) check_factor(call, "softcap / temperature", tokens.softcap);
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
  TokenLogprobsRequest request{logits, ids, results};
  run_token_logprobs(call, plan_token_logprobs(call, request, options));
  call.finish();
}

void token_logprobs_backward(Context& context, const ConstView& logits, const ConstView& ids,
                             const TokenLogprobsUpstream& upstream, const View& grad,
                             const TokenLogprobsOptions& options) {
  Call call(context, "token_logprobs_backward");
  call.never_wait();
  TokenLogprobsRequest request{logits, ids, {}, upstream, grad};
  run_token_logprobs(call, plan_token_logprobs(call, request, options));
  call.finish();
}

}  // namespace logitkit
