// The plans of cross-entropy, of log-probabilities with entropy, and of the fused head's steps.
#include <bit>

#include "backends/metal/plan.h"
#include "backends/metal/through_cpu.h"
#include "problems/linear_cross_entropy.h"
#include "problems/token_logprobs.h"
#include "rules/cross_entropy.h"

namespace logitkit::metal {
namespace {

using Problem = CrossEntropyProblem;

static_assert(msl::kTargetGrad == int{Problem::kTargetGrad});
static_assert(sizeof(msl::TokenTotals) == sizeof(TokenTotals));

void report_bad_target(Runtime& runtime, const Problem& problem) {
  if (problem.is_soft()) return;
  report_bad_id(runtime, problem.target.data, problem.target.dtype, problem.positions,
                Problem::kTarget, problem.ids, problem.faults);
}

msl::Targets targets_of(Plan& plan, const Problem& problem) {
  const bool divides_by_weight =
      problem.reduction == Reduction::kMean && !problem.has_normalizer && !problem.is_soft();
  return {.positions = walk_of(problem.positions),
          .target = plan.operand(problem.target),
          .weight = plan.operand(problem.weight),
          .ids = {problem.ids.bound, problem.ids.ignore_index, problem.ids.ignores},
          .is_soft = problem.is_soft(),
          .divides_by_weight = divides_by_weight,
          .denominator =
              plan.number(problem.has_normalizer ? problem.normalizer
                                                 : NumberSource{.value = denominator(problem, 0)}),
          .loss = plan.operand(problem.loss)};
}

msl::CrossEntropyRules rules_of(const Problem& problem) {
  const auto rules = CrossEntropyRules<float>::of(problem);
  return {std::bit_cast<msl::LogitMap>(rules.map), rules.kept, rules.uniform, rules.z_loss,
          rules.target_grad_factor};
}

msl::Spans spans_along_classes(const Problem& problem) {
  return spans_of(problem.positions.count, problem.num_classes, problem.classes_are_inner);
}

void sum_positions(Plan& plan, const msl::SumPositions& sum) {
  launch_reduction<msl::LossTotals>(plan, sum, sum.reads_targets * sum.targets.positions.count);
}

void cross_entropy(Runtime& runtime, const Problem& problem) {
  // Nobody shards a vocabulary among Macs, so that case has no kernel.
  if (problem.is_slice()) return cross_entropy_through_cpu(runtime, problem);
  report_bad_target(runtime, problem);
  Plan plan(runtime);
  const msl::LossRows rows{
      .spans = spans_along_classes(problem),
      .targets = targets_of(plan, problem),
      .rules = rules_of(problem),
      .logits = plan.operand(problem.logits),
      .grad = plan.operand(problem.grad),
      .target_grad = plan.operand(problem.target_grad),
      .stats_in = plan.place(problem.stats_in),
      .stats_out = plan.place(problem.stats_out),
      .upstream = plan.number(problem.upstream),
      .tally = problem.wants_grads() ? plan.scratch<msl::LossTotals>(1) : kAbsent,
      .losses = problem.reduces_loss() ? plan.scratch<float>(problem.positions.count) : kAbsent,
      .has_spread = problem.has_spread(),
      .guards_logits = problem.guards_logits()};
  if (problem.wants_grads()) {
    sum_positions(plan, {rows.targets, kAbsent, rows.tally, problem.needs_tally(),
                         std::bit_cast<uint64_t>(problem.logit_scale)});
  }
  launch_rows<msl::PartStats>(plan, rows, problem.stats_in == nullptr, problem.wants_grads());
  if (problem.reduces_loss()) sum_positions(plan, {rows.targets, rows.losses, kAbsent, 1});
}

void token_logprobs(Runtime& runtime, const TokenLogprobsProblem& problem) {
  if (problem.moments != nullptr) return token_logprobs_through_cpu(runtime, problem);
  const Problem& tokens = problem.tokens;
  report_bad_target(runtime, tokens);
  Plan plan(runtime);
  const msl::EntropyRows rows{.spans = spans_along_classes(tokens),
                              .targets = targets_of(plan, tokens),
                              .rules = rules_of(tokens),
                              .logits = plan.operand(tokens.logits),
                              .grad = plan.operand(tokens.grad),
                              .upstream = plan.number(tokens.upstream),
                              .logit_scale = std::bit_cast<uint64_t>(tokens.logit_scale),
                              .positions = walk_of(problem.positions),
                              .entropy = plan.operand(problem.entropy),
                              .entropy_upstream = plan.number(problem.entropy_upstream),
                              .correct = plan.place(problem.correct)};
  launch_rows<msl::PartStats>(plan, rows, true, tokens.wants_grads());
}

void choose_tokens(Runtime& runtime, const TokenChoice& choice) {
  report_bad_target(runtime, choice.problem);
  Plan plan(runtime);
  plan.launch(msl::ChooseTokens{targets_of(plan, choice.problem), choice.drops_ignored,
                                plan.place(choice.positions), plan.place(choice.ids),
                                plan.place(choice.totals)},
              1);
}

template <class Void>
msl::TokenRows token_rows(Plan& plan, const TokenRows<Void>& rows) {
  return {plan.operand(rows.data, rows.dtype, rows.column_stride), walk_of(rows.layout),
          plan.place(rows.positions)};
}

void copy_rows(Runtime& runtime, const RowCopy& copy) {
  Plan plan(runtime);
  plan.launch(msl::CopyRows{token_rows(plan, copy.from), token_rows(plan, copy.to), copy.rows,
                            copy.columns, copy.accumulate, plan.place(copy.ids), copy.filler},
              groups_for(copy.rows * ceil_div(copy.columns, msl::kPack)));
}

void sum_tokens(Runtime& runtime, const TokenSum& sum) {
  Plan plan(runtime);
  plan.launch(msl::SumTokens{.targets = targets_of(plan, sum.problem),
                             .reduces_loss = sum.problem.reduces_loss(),
                             .count = sum.count,
                             .chosen = plan.place(sum.chosen),
                             .losses = plan.operand(sum.losses, sum.dtype),
                             .entropies = plan.operand(sum.entropies, sum.dtype),
                             .correct = plan.place(sum.correct),
                             .counted_out = plan.place(sum.counted_out),
                             .correct_out = plan.place(sum.correct_out),
                             .entropy_out = plan.operand(sum.entropy_out)},
              1);
}

}  // namespace

void use_loss_kernels(Backend& backend) {
  backend.cross_entropy = cross_entropy;
  backend.token_logprobs = token_logprobs;
  backend.choose_tokens = choose_tokens;
  backend.copy_rows = copy_rows;
  backend.sum_tokens = sum_tokens;
}

}  // namespace logitkit::metal
