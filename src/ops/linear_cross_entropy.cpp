// Checks the fused head's arguments. Each call is planned as the unfused operator on a view that
// has only the logits' shape and dtype, which checks the options and the targets. run_in_chunks
// then computes the logits a chunk at a time.
#include "ops/linear_cross_entropy.h"

#include <vector>

#include "core/text.h"
#include "ops/axis.h"
#include "ops/cross_entropy.h"
#include "ops/linear_chunks.h"
#include "ops/token_logprobs.h"

namespace logitkit {
namespace {

void check_operand(const Call& call, const char* name, const ConstView& operand, DType dtype) {
  call.check_view(name, operand);
  if (operand.dtype == dtype) return;
  call.fail<TypeError>(name, text(operand.dtype),
                       text(name, " is ", operand.dtype, ", but input is ", dtype,
                            ". Convert one of them, so that both have one dtype."));
}

void check_wide_or_same(const Call& call, const char* name, DType dtype, DType input) {
  if (dtype == input || dtype == real_dtype(input)) return;
  const std::string given = is_known(dtype) ? text(dtype) : text(static_cast<int>(dtype));
  call.fail<TypeError>(name, given,
                       text(name, " is ", given, ", but input is ", input, ", so it must be ",
                            input, input == real_dtype(input) ? "." : " or float32."));
}

void state_gradient(const Call& call, const char* name, std::optional<View>& grad,
                    const ConstView& of) {
  if (!grad) return;
  grad = call.float_output(name, *grad, real_dtype(of.dtype), of.shape);
  check_wide_or_same(call, name, grad->dtype, of.dtype);
}

// Checks the head's tensors and states their gradients. Returns a view with the logits' shape and
// dtype, whose memory nothing reads.
ConstView check_head(const Call& call, LinearHead& head, const char* ids_name,
                     const ConstView& ids) {
  const ConstView& input = head.input;
  const ConstView& weight = head.weight;
  const LinearOptions& options = head.options;
  call.check_view("input", input);
  call.check_float("input", input);
  check_operand(call, "linear_weight", weight, input.dtype);
  check_ids_of_rows(call, ids_name, ids, "input", input);
  const int64_t hidden = input.shape[input.rank() - 1];
  if (weight.rank() != 2 || weight.shape[1] != hidden || weight.shape[0] == 0) {
    const bool flipped = weight.rank() == 2 && weight.shape[0] == hidden && weight.shape[1] > 0;
    call.fail("linear_weight", text(weight.shape),
              text("linear_weight has shape ", weight.shape, ", but input ", input.shape,
                   " needs (V, ", hidden, "), with a row for each of at least one class.",
                   flipped ? " Pass its transpose." : ""));
  }
  if (options.linear_bias) {
    check_operand(call, "linear_bias", *options.linear_bias, input.dtype);
    call.check_shape("linear_bias", *options.linear_bias, {weight.shape[0]});
    state_gradient(call, "linear_bias_grad", head.grads.linear_bias, *options.linear_bias);
  } else if (head.grads.linear_bias) {
    call.fail("linear_bias_grad", {},
              "linear_bias_grad is asked for, but there is no linear_bias.");
  }
  state_gradient(call, "input_grad", head.grads.input, input);
  state_gradient(call, "linear_weight_grad", head.grads.linear_weight, weight);
  const DType logits_dtype = options.logits_dtype.value_or(input.dtype);
  check_wide_or_same(call, "logits_dtype", logits_dtype, input.dtype);
  if (const auto bytes = options.workspace_bytes; bytes && *bytes <= 0) {
    call.fail("workspace_bytes", *bytes,
              text("workspace_bytes is ", *bytes, ", but must be above 0."));
  }

  ConstView logits =
      view_of(call.backend().fault_blocks(), logits_dtype, ids.shape, {}, input.device);
  logits.shape.push_back(weight.shape[0]);
  for (int axis = 0; axis < logits.rank(); ++axis) logits.strides.push_back(0);
  return logits;
}

TokenStats state_stats(const Call& call, const TokenStats& given, DType logits) {
  return {call.output("counted", given.counted, DType::kInt64, {}),
          call.output("correct", given.correct, DType::kInt64, {}),
          call.float_output("entropy", given.entropy, real_dtype(logits), {})};
}

// `outputs` and `inputs` list the call's tensors other than those in `head`.
void check_no_overlap(const Call& call, const LinearHead& head, std::vector<Named> outputs,
                      std::initializer_list<Named> inputs) {
  outputs.insert(outputs.end(), {{"input_grad", head.grads.input},
                                 {"linear_weight_grad", head.grads.linear_weight},
                                 {"linear_bias_grad", head.grads.linear_bias}});
  for (auto output = outputs.begin(); output != outputs.end(); ++output) {
    if (!output->view) continue;
    call.check_apart(output->name, *output->view, inputs);
    call.check_apart(output->name, *output->view,
                     {{"input", head.input},
                      {"linear_weight", head.weight},
                      {"linear_bias", head.options.linear_bias}});
    for (auto other = outputs.begin(); other != output; ++other) {
      call.check_apart(output->name, *output->view, {*other});
    }
  }
}

void logprobs_call(Context& context, const char* op, LinearHead head, TokenLogprobsRequest request,
                   const TokenLogprobsOptions& options) {
  Call call(context, op);
  request.logits = check_head(call, head, "ids", request.ids);
  const TokenLogprobsProblem problem = plan_token_logprobs(call, request, options);
  std::vector<Named> outputs;
  if (const auto& results = request.results) {
    outputs = {{"logprobs", results->logprobs}, {"entropy", results->entropy}};
  }
  check_no_overlap(call, head, outputs,
                   {{"ids", request.ids},
                    {"upstream", tensor_in(request.upstream.logprobs)},
                    {"upstream", tensor_in(request.upstream.entropy.value_or(0.0))}});
  run_in_chunks(call, head, problem, {});
}

}  // namespace

void linear_cross_entropy_call(Context& context, const char* op, LinearCrossEntropyRequest request,
                               const CrossEntropyOptions& options) {
  Call call(context, op);
  LinearHead& head = request.head;
  const ConstView logits = check_head(call, head, "target", request.target);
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
  run_in_chunks(call, head, problem, request.stats);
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
