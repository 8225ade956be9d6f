#include "ops/id_lists.h"

#include <array>
#include <bit>

#include "ops/cross_entropy.h"
#include "ops/id_error.h"
#include "problems/check_indices.h"
#include "problems/linear_cross_entropy.h"

namespace logitkit {
namespace {

using Problem = IdListProblem;

FaultSite site_of(const TokenLogprobsRequest& request, const TokenLogprobsOptions& options) {
  return {.raise = raise_bad_token,
          .has_ignore_index = true,
          .ignore_index = options.ignore_index,
          .bound = request.logits.shape[request.logits.rank() - 1]};
}

}  // namespace

bool ListedIds::are_needed(const TokenLogprobsRequest& request,
                           const TokenLogprobsOptions& options) {
  const auto& results = request.results;
  return options.support || request.ids.rank() == request.logits.rank() ||
         request.upstream.mean_logit || request.upstream.log_sum_sq_probs ||
         (results && (results->is_top1 || results->mean_logit || results->log_sum_sq_probs));
}

ListedIds::ListedIds(Call& call, const TokenLogprobsRequest& request,
                     const TokenLogprobsOptions& options)
    : call_(call),
      request_(request),
      options_(options),
      positions_(without_axis(request.logits.shape, request.logits.rank() - 1)) {
  const int list_axis = positions_.size();
  std::array<Dims, Problem::kOperands> strides{};
  // Notes an operand's strides, and returns the one along its list, if it has such an axis.
  const auto place = [&](int operand, const Dims& all) {
    const bool is_list = all.size() > list_axis;
    strides[operand] = is_list ? without_axis(all, list_axis) : all;
    return is_list ? all[list_axis] : 0;
  };
  const auto tensor = [&]<class Void>(int operand, const std::optional<BasicView<Void>>& view) {
    if (!view) return AxisTensor<Void>{};
    return AxisTensor<Void>{memory_of(*view), view->dtype, place(operand, view->strides)};
  };

  const FaultSite site = site_of(request, options);
  lists_.ids = tensor(Problem::kIds, std::optional(request.ids));
  lists_.num_ids = request.ids.rank() > list_axis ? request.ids.shape[list_axis] : 1;
  lists_.id_range = id_range(site, request.ids.dtype);
  if (options.support) {
    lists_.has_support = true;
    lists_.support = tensor(Problem::kSupport, options.support);
    lists_.support_size = options.support->shape[list_axis];
    lists_.support_range = id_range(site, options.support->dtype);
  }
  if (const auto& results = request.results) {
    lists_.logprobs = tensor(Problem::kLogprobs, std::optional(results->logprobs));
    lists_.is_top1 = tensor(Problem::kIsTop1, results->is_top1);
    const std::array summaries{results->entropy, results->mean_logit, results->log_sum_sq_probs};
    for (int j = 0; j < kRowSummaries; ++j) {
      lists_.summaries[j] = tensor(Problem::kSummary + j, summaries[j]);
    }
  } else {
    const TokenLogprobsUpstream& given = request.upstream;
    lists_.upstream = number_source(call, "upstream", given.logprobs);
    lists_.upstream_stride =
        place(Problem::kLogprobs, upstream_strides(call, given.logprobs, request.ids.shape));
    const std::array summaries{given.entropy, given.mean_logit, given.log_sum_sq_probs};
    for (int j = 0; j < kRowSummaries; ++j) {
      const NumberOrView upstream = summaries[j].value_or(0.0);
      lists_.has_summary_upstream[j] = summaries[j].has_value();
      lists_.summary_upstreams[j] = number_source(call, "upstream", upstream);
      place(Problem::kSummary + j, upstream_strides(call, upstream, positions_));
    }
  }
  lists_.positions = fold_layout<Problem::kOperands>(positions_, strides);
  if (options.support || !request.results) {
    // At least half of the table stays empty, which keeps its probes short.
    lists_.table_size =
        static_cast<int64_t>(std::bit_ceil(2 * static_cast<uint64_t>(lists_.num_slots())));
  }
  lists_.tokens = call.runtime().workspace.reserve<int64_t>(lists_.positions.count);
}

ConstView ListedIds::tokens() const {
  return view_of(lists_.tokens, DType::kInt64, positions_, contiguous_strides(positions_),
                 call_.runtime().device);
}

void ListedIds::mark() {
  const FaultSite site = site_of(request_, options_);
  for (const Named& list : {Named{"ids", request_.ids}, Named{"support", options_.support}}) {
    if (!list.view) continue;
    const ConstView& ids = *list.view;
    call_.run(&Backend::check_indices,
              {memory_of(ids), ids.dtype, fold_layout<1>(ids.shape, {ids.strides}),
               id_range(site, ids.dtype), call_.fault_sink(list.name, ids, site)});
  }
  call_.run(&Backend::id_lists, lists_);
}

int64_t ListedIds::bytes_per_row() const {
  // Eight bytes for the lead, for its flag, and for each number and entry of the table.
  return 8 * (2 + Problem::kNumbers + lists_.table_size) +
         lists_.num_slots() * int64_t{sizeof(IdSlot)};
}

void ListedIds::score(const CrossEntropyProblem& rows, Memory<const int64_t> positions) const {
  const int64_t count = rows.positions.count;
  if (count == 0) return;
  Workspace& workspace = call_.runtime().workspace;
  const Workspace::Scope scope(workspace);
  int64_t bytes = 0;
  if (__builtin_mul_overflow(count, bytes_per_row(), &bytes)) throw std::bad_alloc();
  Problem lists = lists_;
  lists.leads = workspace.reserve<char>(bytes).as<int64_t>();
  lists.lead_is_top1 = lists.leads.plus(count).as<bool>();
  lists.numbers = lists.leads.plus(2 * count);
  lists.table = lists.leads.plus((2 + Problem::kNumbers) * count).as<unsigned long long>();
  lists.slots = lists.table.plus(count * lists.table_size).as<IdSlot>();
  lists.rows =
      only_operands<2>(rows.positions, {CrossEntropyProblem::kLogits, CrossEntropyProblem::kGrad});
  lists.row_positions = positions;
  lists.logits = rows.logits;
  lists.grad = rows.grad;
  lists.num_classes = rows.num_classes;
  lists.logit_scale = rows.logit_scale;
  lists.softcap = rows.softcap;

  lists.step = Problem::Step::kPick;
  call_.run(&Backend::id_lists, lists);
  run_token_logprobs(call_, problem_of_leads(rows, lists));
  lists.step = Problem::Step::kFinish;
  call_.run(&Backend::id_lists, lists);
}

TokenLogprobsProblem ListedIds::problem_of_leads(const CrossEntropyProblem& rows,
                                                 const Problem& lists) const {
  using Tokens = CrossEntropyProblem;
  const int64_t count = rows.positions.count;
  const DType real = real_dtype(rows.logits.dtype);
  const auto numbers = [&](int which) {
    return lists.numbers.plus_bytes(which * count * dtype_size(real));
  };
  const auto wants = [&](RowSummary which) {
    return lists.summaries[which].data != nullptr || lists.has_summary_upstream[which];
  };
  TokenLogprobsProblem problem{.tokens = rows, .positions = fold_layout<2>({count}, {{{1}, {1}}})};
  Tokens& tokens = problem.tokens;
  for (const int operand : {Tokens::kTarget, Tokens::kLoss, Tokens::kUpstream}) {
    make_dense(tokens.positions, operand);
  }
  tokens.target = {lists.leads, DType::kInt64, 0};
  tokens.loss = {numbers(Problem::kLeadLogprob), real, 0};
  tokens.upstream = {numbers(Problem::kLeadUpstream), real};

  const bool wants_moments = wants(kMeanLogit) || wants(kLogSumSqProbs);
  if (!wants_moments && !wants(kRowEntropy) && lists.is_top1.data == nullptr) return problem;
  problem.entropy = {numbers(Problem::kLeadLogprob + 1 + kRowEntropy), real, 0};
  problem.entropy_upstream = {numbers(Problem::kLeadUpstream + 1 + kRowEntropy), real};
  if (lists.is_top1.data != nullptr) problem.correct = lists.lead_is_top1;
  if (wants_moments) {
    problem.moments = numbers(Problem::kLeadLogprob + 1 + kMeanLogit);
    problem.moments_upstream = numbers(Problem::kLeadUpstream + 1 + kMeanLogit);
  }
  return problem;
}

}  // namespace logitkit
