// Each `list` names the operands of one kind of problem, and how far each reaches.
#include "backends/metal/through_cpu.h"

#include "backends/metal/mirror.h"
#include "backends/metal/plan.h"
#include "problems/argmax.h"
#include "problems/check_indices.h"
#include "problems/compare.h"
#include "problems/divergence.h"
#include "problems/id_lists.h"
#include "problems/linear_cross_entropy.h"
#include "problems/lookup.h"
#include "problems/masked_select.h"
#include "problems/sample.h"
#include "problems/softmax.h"
#include "problems/token_logprobs.h"
#include "problems/topk.h"
#include "problems/vocab_parallel.h"

namespace logitkit::metal {
namespace {

// Rows that lie far apart, as in logits[:, -1], are packed on the GPU first, so that the memory
// between them is not copied.
template <int N>
void add_logits(Mirror& mirror, AxisTensor<const void>& logits, Layout<N>& rows, int operand,
                int64_t size) {
  Runtime& runtime = mirror.runtime();
  const Reach reach = over(rows, operand) + along(size, logits.stride);
  const int64_t count = rows.count * size;
  if (MetalBackend::of(runtime).has_kernels() && !reach.is_empty &&
      reach.high - reach.low > 2 * count) {
    msl::Walk walk{rows.rank + 1, count};
    int64_t step = 1;
    for (int axis = rows.rank; axis >= 0; step *= walk.shape[axis--]) {
      const bool is_row = axis < rows.rank;
      walk.shape[axis] = is_row ? rows.shape[axis] : size;
      walk.strides[axis][0] = step;
      walk.strides[axis][1] =
          std::exchange(is_row ? rows.strides[axis][operand] : logits.stride, step);
    }
    const int bytes = dtype_size(logits.dtype);
    const Memory<void> packed = runtime.workspace.reserve<char>(count * bytes);
    copy_elements(runtime, packed, std::exchange(logits.data, packed), walk, bytes);
  }
  mirror.add_rows(logits, over(rows, operand), size);
}

void list(Mirror& mirror, ArgmaxProblem& p) {
  mirror.add(p.input, dtype_size(p.dtype), over(p.rows, p.kInput) + over(p.along));
  mirror.add(p.values, dtype_size(p.dtype), over(p.rows, p.kValues));
  mirror.add(p.indices, over(p.rows, p.kIndices));
}

void list(Mirror& mirror, CheckIndicesProblem& p) {
  mirror.add(p.ids, dtype_size(p.dtype), over(p.layout));
  mirror.add(p.faults);
}

void list(Mirror& mirror, CompareProblem& p) {
  for (int i = 0; i < 2; ++i) mirror.add(p.data[i], dtype_size(p.dtype[i]), over(p.layout, i));
}

void list(Mirror& mirror, SoftmaxProblem& p) {
  const int64_t results = p.kind == SoftmaxKind::kNormalizers ? 2 : 1;
  add_logits(mirror, p.input, p.rows, p.kInput, p.size);
  mirror.add_rows(p.upstream, over(p.rows, p.kUpstream), p.sums_upstream() ? p.size : 1);
  mirror.add(p.out, over(p.rows, p.kOut) +
                        (p.writes_elements() ? along(p.size, p.out.stride) : along(results)));
}

// The fused head's own problem has only these operands, since its logits never exist.
void list_targets(Mirror& mirror, CrossEntropyProblem& p) {
  mirror.add_rows(p.target, over(p.positions, p.kTarget), p.is_soft() ? p.num_classes : 1);
  mirror.add_rows(p.weight, {}, p.vocab_size());
  mirror.add(p.loss, p.reduces_loss() ? Reach{} : over(p.positions, p.kLoss));
  mirror.add(p.normalizer, {});
  mirror.add(p.faults);
}

void list(Mirror& mirror, CrossEntropyProblem& p) {
  list_targets(mirror, p);
  mirror.add_rows(p.logits, over(p.positions, p.kLogits), p.num_classes);
  mirror.add_rows(p.grad, over(p.positions, p.kGrad), p.num_classes);
  mirror.add_rows(p.target_grad, over(p.positions, p.kTargetGrad), p.num_classes);
  mirror.add(p.upstream, over(p.positions, p.kUpstream));
  const Reach stats = along((p.is_slice() ? kSliceStats : kCrossEntropyStats) * p.positions.count);
  mirror.add(p.stats_in, sizeof(float), stats);
  mirror.add(p.stats_out, sizeof(float), stats);
}

void list(Mirror& mirror, SliceMerge& p) {
  mirror.add(p.parts, dtype_size(p.dtype), along(p.ranks * kSliceStats * p.positions));
  mirror.add(p.whole, dtype_size(p.dtype), along(kSliceStats * p.positions));
}

void list(Mirror& mirror, TokenLogprobsProblem& p) {
  list(mirror, p.tokens);
  mirror.add(p.entropy, over(p.positions, p.kEntropy));
  mirror.add(p.entropy_upstream, over(p.positions, p.kEntropyUpstream));
  mirror.add(p.correct, along(p.positions.count));
  mirror.add(p.moments, sizeof(float), along(2 * p.positions.count));
  mirror.add(p.moments_upstream, sizeof(float), along(2 * p.positions.count));
}

void list(Mirror& mirror, IdListProblem& p) {
  const auto each = [&](int operand) { return over(p.positions, operand); };
  mirror.add_rows(p.ids, each(p.kIds), p.num_ids);
  mirror.add_rows(p.support, each(p.kSupport), p.support_size);
  mirror.add(p.tokens, along(p.positions.count));
  mirror.add_rows(p.logprobs, each(p.kLogprobs), p.num_ids);
  mirror.add_rows(p.is_top1, each(p.kIsTop1), p.num_ids);
  mirror.add(p.upstream, each(p.kLogprobs) + along(p.num_ids, p.upstream_stride));
  for (int j = 0; j < kRowSummaries; ++j) {
    mirror.add(p.summaries[j], each(p.kSummary + j));
    mirror.add(p.summary_upstreams[j], each(p.kSummary + j));
  }
  const int64_t rows = p.rows.count;
  if (p.step == IdListProblem::Step::kPick) {
    mirror.add_rows(p.logits, over(p.rows, p.kLogits), p.num_classes);
  } else {
    mirror.add_rows(p.grad, over(p.rows, p.kGrad), p.num_classes);
  }
  mirror.add(p.row_positions, along(rows));
  mirror.add(p.leads, along(rows));
  mirror.add(p.lead_is_top1, along(rows));
  mirror.add(p.numbers, sizeof(float), along(p.kNumbers * rows));
  mirror.add(p.slots, along(rows * p.num_slots()));
  mirror.add(p.table, along(rows * p.table_size));
}

void list(Mirror& mirror, DivergenceProblem& p) {
  const int64_t count = p.tokens.positions.count;
  list(mirror, p.tokens);
  mirror.add_rows(p.teacher, over(p.tokens.positions, p.kTeacherOperand), p.tokens.num_classes);
  mirror.add(p.normalizers, along(count));
  mirror.add(p.entropies, sizeof(float), along(count));
  mirror.add(p.stats_in, sizeof(float), along(kDivergenceStats * count));
  mirror.add(p.stats_out, sizeof(float), along(kDivergenceStats * count));
}

void list(Mirror& mirror, TokenChoice& p) {
  list_targets(mirror, p.problem);
  mirror.add(p.positions, along(p.problem.positions.count));
  mirror.add(p.ids, along(p.problem.positions.count));
  mirror.add(p.totals, {});
}

void list(Mirror& mirror, RowCopy& p) {
  mirror.add(p.from, over(p.from.layout) + along(p.columns, p.from.column_stride));
  mirror.add(p.to, over(p.to.layout) + along(p.columns, p.to.column_stride));
  for (auto* ids : {&p.from.positions, &p.to.positions, &p.ids}) mirror.add(*ids, along(p.rows));
}

void list(Mirror& mirror, TokenSum& p) {
  list_targets(mirror, p.problem);
  mirror.add(p.chosen, {});
  mirror.add(p.losses, dtype_size(p.dtype), along(p.count));
  mirror.add(p.entropies, dtype_size(p.dtype), along(p.count));
  mirror.add(p.correct, along(p.count));
  mirror.add(p.counted_out, {});
  mirror.add(p.correct_out, {});
  mirror.add(p.entropy_out, {});
}

void list(Mirror& mirror, LookupProblem& p) {
  mirror.add(p.table, over(p.items, kTable) + over(p.axis.places) + along(p.item_bytes));
  mirror.add(p.out, over(p.items, kResult) + along(p.item_bytes));
  mirror.add(p.axis.ids, dtype_size(p.axis.dtype), over(p.items, kIds));
  mirror.add(p.axis.faults);
}

void list(Mirror& mirror, LookupBackwardProblem& p) {
  mirror.add(p.upstream, dtype_size(p.dtype), over(p.lines, kResult) + over(p.list, kResult));
  mirror.add(p.grad, dtype_size(p.dtype), over(p.whole_grad));
  mirror.add(p.axis.ids, dtype_size(p.axis.dtype), over(p.lines, kIds) + over(p.list, kIds));
  mirror.add(p.axis.faults);
}

void list(Mirror& mirror, MaskCountProblem& p) { mirror.add(p.mask, over(p.layout, kMask)); }

void list(Mirror& mirror, MaskProblem& p) {
  const Reach masked = over(p.counted.layout, kMasked);
  const Reach packed = along(p.list_size, p.list_stride);
  mirror.add(p.counted.mask, over(p.counted.layout, kMask));
  mirror.add(p.counted.before, along(p.counted.num_tiles + 1));
  mirror.add(p.from, p.element_bytes, p.move == MaskMove::kUnpack ? packed : masked);
  mirror.add(p.to, p.element_bytes, p.move == MaskMove::kUnpack ? masked : packed);
  mirror.add(p.faults);
}

void list(Mirror& mirror, SampleProblem& p) {
  add_logits(mirror, p.logits, p.rows, kSampleLogits, p.vocabulary);
  for (int setting = 0; setting <= kTopK; ++setting) {
    mirror.add(p.numbers[setting], over(p.rows, setting));
  }
  mirror.add(p.seed, over(p.rows, kSeed));
  mirror.add(p.step, over(p.rows, kStep));
  for (int operand = kBiasValues; operand <= kAllowed; ++operand) {
    ListTensor& tensor = p.lists[operand - kBiasValues];
    auto rows = only_operands<1>(p.rows, {operand});
    // The last place has no draft. Places are the last axis, which a draft's ids keep from folding.
    if (operand == kDraftProbs && tensor.size > 0) --rows.shape[rows.rank - 1];
    mirror.add_rows(tensor, over(rows), tensor.size);
  }
  mirror.add(p.tokens, over(p.rows, kSampleTokens));
  mirror.add(p.status, over(p.rows, kSampleStatus));
  mirror.add_rows(p.probs, over(p.rows, kSampleProbs), p.vocabulary);
  mirror.add(p.faults);
}

void list(Mirror& mirror, DraftProblem& p) {
  SampleProblem& drawn = p.drawn;
  ListTensor& ids = drawn.lists[kDraftIds - kBiasValues];
  mirror.add_rows(ids, over(drawn.rows, kDraftIds), ids.size);
  mirror.add(drawn.tokens, over(drawn.rows, kSampleTokens));
  mirror.add(drawn.status, over(drawn.rows, kSampleStatus));
  mirror.add(p.counts, over(p.sequences));
  mirror.add(drawn.faults);
}

void list(Mirror& mirror, LogprobsProblem& p) {
  add_logits(mirror, p.logits, p.rows, p.kLogits, p.vocabulary);
  mirror.add(p.normalizers, along(2 * p.rows.count));
  mirror.add(p.tokens, over(p.rows, p.kTokens));
  mirror.add(p.logprobs, over(p.rows, p.kLogprobs));
  mirror.add_rows(p.top_ids, over(p.rows, p.kTopIds), p.num_top);
  mirror.add_rows(p.top_logprobs, over(p.rows, p.kTopLogprobs), p.num_top);
}

void list(Mirror& mirror, TopkProblem& p) {
  add_logits(mirror, p.input, p.rows, p.kInput, p.size);
  mirror.add_rows(p.values, over(p.rows, p.kValues), p.k);
  mirror.add_rows(p.indices, over(p.rows, p.kIndices), p.k);
}

void list(Mirror& mirror, TopkBackwardProblem& p) {
  mirror.add(p.indices, over(p.picks, p.kIndices));
  mirror.add(p.upstream, dtype_size(p.grad.dtype), over(p.picks, p.kUpstream));
  mirror.add(p.grad, over(p.whole_grad));
  mirror.add(p.faults);
}

Differences on_device(Runtime& /*runtime*/, const CompareProblem& /*problem*/,
                      const Differences& found) {
  return found;
}

CountedMask on_device(Runtime& runtime, const MaskCountProblem& problem, CountedMask counted) {
  const auto before = runtime.workspace.reserve<int64_t>(counted.num_tiles + 1);
  runtime.backend->upload(before, counted.before, (counted.num_tiles + 1) * sizeof(int64_t),
                          runtime.stream);
  counted.mask = problem.mask;
  counted.before = before;
  return counted;
}

template <auto kEntry, class Problem, class Result>
Result through_cpu(Runtime& runtime, const Problem& given) {
  Problem problem = given;
  Mirror mirror(runtime);
  list(mirror, problem);
  mirror.download();
  Runtime& cpu = MetalBackend::of(runtime).cpu_for(runtime);
  const Workspace::Scope scope(cpu.workspace);
  const auto kernel = ((*cpu.backend).*kEntry).function;
  if constexpr (std::is_void_v<Result>) {
    kernel(cpu, problem);
    mirror.upload();
  } else {
    return on_device(runtime, given, kernel(cpu, problem));
  }
}

template <auto... kEntries>
void assign(Backend& backend) {
  ((backend.*kEntries = through_cpu<kEntries>), ...);
}

}  // namespace

void use_cpu(Backend& backend) {
  assign<&Backend::argmax, &Backend::check_indices, &Backend::compare, &Backend::cross_entropy,
         &Backend::merge_slices, &Backend::token_logprobs, &Backend::id_lists, &Backend::divergence,
         &Backend::softmax, &Backend::choose_tokens, &Backend::copy_rows, &Backend::sum_tokens,
         &Backend::lookup, &Backend::lookup_backward, &Backend::count_mask, &Backend::move_masked,
         &Backend::sample, &Backend::finish_drafts, &Backend::write_logprobs, &Backend::topk,
         &Backend::topk_backward>(backend);
}

void softmax_through_cpu(Runtime& runtime, const SoftmaxProblem& problem) {
  through_cpu<&Backend::softmax, SoftmaxProblem, void>(runtime, problem);
}

void token_logprobs_through_cpu(Runtime& runtime, const TokenLogprobsProblem& problem) {
  through_cpu<&Backend::token_logprobs, TokenLogprobsProblem, void>(runtime, problem);
}

void cross_entropy_through_cpu(Runtime& runtime, const CrossEntropyProblem& problem) {
  through_cpu<&Backend::cross_entropy, CrossEntropyProblem, void>(runtime, problem);
}

}  // namespace logitkit::metal
