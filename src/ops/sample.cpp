#include "ops/sample.h"

#include <sys/random.h>

#include <array>

#include "ops/sample_planner.h"
#include "ops/softmax.h"
#include "ops/topk.h"

namespace logitkit {
namespace {

void write_logprobs(const Call& call, const ConstView& logits, const SampleOutputs& outputs) {
  const int axis = logits.rank() - 1;
  LogprobsProblem problem{.vocabulary = logits.shape[axis],
                          .logits = along_axis(logits, axis),
                          .normalizers = row_normalizers(call, logits),
                          .tokens = memory_of(outputs.tokens).as<const int64_t>()};
  std::array<Dims, LogprobsProblem::kOperands> strides{without_last(logits.strides),
                                                       outputs.tokens.strides};
  if (outputs.logprobs) {
    problem.logprobs = memory_of(*outputs.logprobs).as<float>();
    strides[LogprobsProblem::kLogprobs] = outputs.logprobs->strides;
  }
  if (outputs.top_ids && outputs.top_logprobs) {
    const View& ids = *outputs.top_ids;
    const View& values = *outputs.top_logprobs;
    run_topk(call, logits, {}, ids, axis);
    problem.num_top = ids.shape[axis];
    problem.top_ids = along_axis_as<int64_t>(ids, axis);
    problem.top_logprobs = along_axis_as<float>(values, axis);
    strides[LogprobsProblem::kTopIds] = without_last(ids.strides);
    strides[LogprobsProblem::kTopLogprobs] = without_last(values.strides);
  }
  problem.rows = fold_layout<LogprobsProblem::kOperands>(without_last(logits.shape), strides);
  call.run(&Backend::write_logprobs, problem);
}

}  // namespace

Dims check_sampled_logits(const Call& call, const ConstView& logits) {
  call.check_view("logits", logits);
  call.check_float("logits", logits);
  const int64_t vocabulary = logits.rank() == 0 ? 0 : logits.shape[logits.rank() - 1];
  if (vocabulary == 0 || vocabulary > kLargestVocabulary) {
    call.fail("logits", text(logits.shape),
              text("logits has shape ", logits.shape, ", but its last axis must hold from 1 to ",
                   kLargestVocabulary, " tokens."));
  }
  return without_last(logits.shape);
}

uint64_t fresh_seed(const Call& call) {
  uint64_t seed = 0;
  if (getentropy(&seed, sizeof seed) != 0) {
    call.fail<DeviceError>("seed", {}, "the operating system gave no entropy. Pass a seed.");
  }
  return seed;
}

void run_sample(Call& call, const ConstView& logits, SampleTargets targets,
                const SampleOptions& options) {
  SamplePlanner planner(call, logits);
  planner.add_filters(options);
  if (targets.outputs) {
    planner.add_randomness(options, targets.counts_steps);
    planner.add_outputs(*targets.outputs);
  }
  if (targets.probs) planner.add_probs(*targets.probs, logits.shape);
  SampleProblem& problem = planner.problem();
  if (problem.rows.count == 0) return;
  problem.keeps_ties = targets.keeps_ties;

  if (options.on_invalid == OnInvalid::kRaise) {
    problem.faults = call.fault_sink(
        "logits", logits,
        {.raise = raise_bad_row, .names_step = targets.counts_steps, .bound = problem.vocabulary});
    problem.faults.step = problem.step.value;
  }
  call.run(&Backend::sample, problem);
  if (targets.outputs && (targets.outputs->logprobs || targets.outputs->top_ids)) {
    write_logprobs(call, logits, *targets.outputs);
  }
  call.finish();
}

void sample(Context& context, const ConstView& logits, const View& tokens,
            const SampleOptions& options) {
  Call call(context, "sample");
  run_sample(call, logits, {.outputs = SampleOutputs{tokens}}, options);
}

void sample_with_logprobs(Context& context, const ConstView& logits, const SampleOutputs& outputs,
                          const SampleOptions& options) {
  Call call(context, "sample_with_logprobs");
  run_sample(call, logits, {.outputs = outputs}, options);
}

void sampling_probs(Context& context, const ConstView& logits, const View& probs,
                    const SampleOptions& options) {
  Call call(context, "sampling_probs");
  run_sample(call, logits, {.probs = probs}, options);
}

Sampler::Sampler(const SampleOptions& options) : options_(options) {
  if (!options.step) return;
  if (options.step->tensor) {
    throw ValueError({.op = "Sampler", .argument = "step"},
                     "step is a tensor, but a Sampler counts from one number.");
  }
  step_ = options.step->value;
}

void Sampler::sample(Context& context, const ConstView& logits, const View& tokens) {
  sample_with_logprobs(context, logits, {tokens});
}

void Sampler::sample_with_logprobs(Context& context, const ConstView& logits,
                                   const SampleOutputs& outputs) {
  Call call(context, "Sampler");
  options_.step = step_;
  run_sample(call, logits, {.outputs = outputs, .counts_steps = true}, options_);
  ++step_;
}

}  // namespace logitkit
