#include "ops/vocab_parallel.h"

#include "ops/token_logprobs.h"
#include "problems/vocab_parallel.h"
#include "rules/row_stats.h"

namespace logitkit {
namespace {

// Writes the whole rows' statistics to `problem.stats_out`.
void exchange_stats(Call& call, const VocabularyShard& shard, CrossEntropyProblem problem) {
  Runtime& runtime = call.runtime();
  const DType real = real_dtype(problem.logits.dtype);
  const int64_t positions = problem.positions.count;
  const auto take = [&](const Dims& shape) {
    return view_of(runtime.workspace.reserve<char>(element_count(shape) * dtype_size(real)), real,
                   shape, contiguous_strides(shape), runtime.device);
  };
  const View own = take({kSliceStats, positions});
  const View all = take({shard.num_ranks, kSliceStats, positions});
  const double slope = LogitMap<double>::of(problem.logit_scale, problem.softcap).slope;
  const SliceMerge merge{real,      memory_of(all), problem.stats_out, shard.num_ranks,
                         positions, slope};

  problem.stats_out = memory_of(own);
  problem.loss.data = nullptr;
  problem.grad.data = nullptr;
  call.run(&Backend::cross_entropy, problem);
  call.finish();
  shard.all_gather(call.for_host_library(own), call.for_host_library(all));
  call.run(&Backend::merge_slices, merge);
}

}  // namespace

void run_vocab_parallel(Call& call, const VocabularyShard& shard, CrossEntropyProblem problem) {
  Workspace& workspace = call.runtime().workspace;
  const Workspace::Scope scope(workspace);
  if (problem.stats_out == nullptr) {
    problem.stats_out = workspace.reserve<double>(kSliceStats * problem.positions.count);
  }
  if (problem.positions.count > 0) exchange_stats(call, shard, problem);
  problem.stats_in = problem.stats_out;
  problem.stats_out = nullptr;
  call.run(&Backend::cross_entropy, problem);
}

void vocab_parallel_call(Context& context, const char* op, const VocabularyShard& shard,
                         CrossEntropyRequest request, const CrossEntropyOptions& options) {
  Call call(context, op);
  if (!request.loss) call.never_wait();
  request.slice = &shard.slice;
  call.check_view(request.input_name, request.input);
  check_ids_of_rows(call, {"target", request.target}, {request.input_name, request.input},
                    IdsPerRow::kOne);
  const CrossEntropyProblem problem = plan_cross_entropy(call, request, options);
  if (request.stats_in) {
    call.run(&Backend::cross_entropy, problem);
  } else {
    run_vocab_parallel(call, shard, problem);
  }
  call.finish();
}

}  // namespace logitkit
