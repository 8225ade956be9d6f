// For each chunk of the tokens that are not ignored: gather their hidden states, multiply, turn the
// logits into their gradient in place, and multiply that into the gradients that are wanted.
#include "ops/linear_chunks.h"

#include <algorithm>
#include <cstddef>

#include "core/matrix.h"
#include "ops/head_chunks.h"

namespace logitkit {
namespace {

// 1 / kScratchShare of the budget is left to the matmul's tiles and the kernels' scratch.
constexpr int64_t kScratchShare = 8;
// A position, an id, two results, two upstream gradients, and whether it is correct.
constexpr int64_t kBytesPerToken = 6 * 8 + 1;
// Matmuls are fastest on whole register tiles, and tensor cores need aligned rows.
constexpr int64_t kRowStep = 32;

using Tokens = CrossEntropyProblem;

// One number for each token, as rows of one column.
template <class Void, int kOperands>
TokenRows<Void> numbers_of(Memory<Void> data, DType dtype, const Layout<kOperands>& all,
                           int operand, Memory<const int64_t> positions) {
  return {data, dtype, only_operands<1>(all, {operand}), 1, positions};
}

class ChunkLoop {
 public:
  ChunkLoop(Call& call, const ChunkedCall& work)
      : call_(call),
        runtime_(call.runtime()),
        work_(work),
        whole_(work.whole),
        stats_(work.stats),
        num_tokens_(whole_.tokens.positions.count),
        real_(real_dtype(work.head.input.dtype)),
        wants_grads_(work.head.wants_grads()),
        budget_(work.head.options.workspace_bytes.value_or(call.capabilities().chunk_budget)),
        head_(call, work.head, num_tokens_, tile_budget()) {
    if (work.teacher != nullptr) teacher_.emplace(call, *work.teacher, num_tokens_, tile_budget());
  }

  void run() {
    take_buffers();
    choose_tokens();
    const int64_t rows = balanced_rows();
    if (wants_grads_) {
      head_.prepare_gradients(num_chosen_, rows < num_chosen_);
      gather_upstream(whole_.tokens.upstream, whole_.tokens.positions, Tokens::kUpstream,
                      upstream_);
      gather_upstream(whole_.entropy_upstream, whole_.positions,
                      TokenLogprobsProblem::kEntropyUpstream, entropy_upstream_);
    }
    for (int64_t first = 0; first < num_chosen_; first += rows) {
      run_chunk(first, std::min(rows, num_chosen_ - first));
    }
    head_.finish_gradients();
    write_results();
  }

 private:
  // The matmuls' tiles get most of the scratch.
  int64_t tile_budget() const {
    return budget_ / kScratchShare / 4 * 3 / (work_.teacher != nullptr ? 2 : 1);
  }

  int64_t rounded_up(int64_t rows) const {
    return std::max(head_.rounded_up(rows), teacher_ ? teacher_->rounded_up(rows) : 0);
  }

  // The most tokens in a chunk. All ranks must use the same chunks, so this depends on nothing that
  // differs between them.
  // fits_one_chunk in python/logitkit/_head.py estimates the same, and a test compares the two.
  int64_t most_rows() const {
    const int64_t row_bytes = head_.bytes_per_row() + (teacher_ ? teacher_->bytes_per_row() : 0) +
                              work_.score_bytes_per_row;
    const int64_t free = budget_ - budget_ / kScratchShare - num_tokens_ * kBytesPerToken;
    const int64_t rows = std::max<int64_t>(free / row_bytes, 1);
    return std::min(rows > kRowStep ? rows / kRowStep * kRowStep : rows, rounded_up(num_tokens_));
  }

  // Equal chunks, so that the last is not a sliver.
  int64_t balanced_rows() const {
    if (num_chosen_ == 0) return 0;
    const int64_t even = ceil_div(num_chosen_, ceil_div(num_chosen_, most_rows()));
    return std::min(rounded_up(ceil_div(even, kRowStep) * kRowStep), most_rows());
  }

  // All buffers are one block, so that calls of other shapes reuse it and do not add to it.
  void take_buffers() {
    MatrixBlock block{runtime_.device};
    const auto lay_out = [&] {
      totals_ = memory_of(block.matrix(1, sizeof(TokenTotals), DType::kUInt8)).as<TokenTotals>();
      positions_ = memory_of(block.matrix(num_tokens_, 1, DType::kInt64)).as<int64_t>();
      ids_ = memory_of(block.matrix(num_tokens_, 1, DType::kInt64)).as<int64_t>();
      correct_ = memory_of(block.matrix(num_tokens_, 1, DType::kBool)).as<bool>();
      for (View* numbers : {&losses_, &entropies_, &upstream_, &entropy_upstream_}) {
        *numbers = block.matrix(num_tokens_, 1, real_);
      }
      head_.lay_out(block, most_rows());
      if (teacher_) teacher_->lay_out(block, most_rows());
    };
    lay_out();
    block = {runtime_.device, runtime_.workspace.reserve<char>(block.used)};
    lay_out();
  }

  // A bad id ends the call here, before any matmul or exchange with another rank.
  void choose_tokens() {
    const bool may_wait = !call_.capabilities().is_asynchronous ||
                          !(runtime_.deferred_checks || call_.is_capturing());
    const bool drops = may_wait && whole_.tokens.ids.ignores;
    call_.run(&Backend::choose_tokens,
              TokenChoice{whole_.tokens, drops, positions_, ids_, totals_});
    call_.finish();
    num_chosen_ = num_tokens_;
    if (!drops) return;
    runtime_.backend->download(&num_chosen_, totals_.plus_bytes(offsetof(TokenTotals, chosen)),
                               sizeof num_chosen_, runtime_.stream);
  }

  // A float tensor is gathered like the tokens. An integer one is a scalar, and is read in place.
  static bool is_per_token(const NumberSource& upstream) {
    return upstream.data != nullptr && is_float(upstream.dtype);
  }

  template <int kOperands>
  void gather_upstream(const NumberSource& from, const Layout<kOperands>& layout, int operand,
                       const View& to) {
    if (!is_per_token(from)) return;
    copy_rows(call_, {numbers_of(from.data, from.dtype, layout, operand, positions_), rows_of(to),
                      num_chosen_, 1});
  }

  void run_chunk(int64_t first, int64_t rows) {
    const TokenRun run{positions_.plus(first), ids_.plus(first), rows};
    const View teacher_logits = teacher_ ? teacher_->logits_of(run) : View{};
    work_.score({chunk_problem(first, rows, head_.logits_of(run)), run.positions, teacher_logits});
    if (wants_grads_) head_.add_gradients(run);
  }

  TokenLogprobsProblem chunk_problem(int64_t first, int64_t rows, const View& logits) const {
    const auto from_first = [&](const View& numbers) {
      return memory_of(submatrix(numbers, first, 0, rows, 1));
    };
    const auto move_upstream = [&](NumberSource& upstream, const View& gathered) {
      if (!is_per_token(upstream)) return Dims{};
      upstream = {from_first(gathered), real_};
      return Dims{1};
    };
    TokenLogprobsProblem chunk = whole_;
    Tokens& tokens = chunk.tokens;
    const Dims next{1};
    const Dims pitch{logits.strides[0]};
    tokens.positions = fold_layout<Tokens::kOperands>(
        {rows}, {pitch, next, next, move_upstream(tokens.upstream, upstream_), pitch, Dims{}});
    chunk.positions = fold_layout<TokenLogprobsProblem::kOperands>(
        {rows}, {next, move_upstream(chunk.entropy_upstream, entropy_upstream_)});
    tokens.classes_are_inner = true;
    tokens.logits = {memory_of(logits), logits.dtype, 1};
    tokens.grad = {wants_grads_ ? memory_of(logits) : nullptr, logits.dtype, 1};
    tokens.target = {ids_.plus(first), DType::kInt64, 0};
    tokens.ids = {tokens.ids.bound, kIgnoredToken, true};
    // choose_tokens has already reported any bad id.
    tokens.faults.block = call_.backend().fault_blocks().plus(kDiscardedFaults);
    tokens.logits_are_scratch = true;
    leave_unreduced(tokens, from_first(losses_), totals_);
    if (chunk.entropy.data != nullptr || stats_) chunk.entropy = {from_first(entropies_), real_, 0};
    if (stats_) chunk.correct = correct_.plus(first);
    return chunk;
  }

  void scatter(const View& numbers, TokenRows<void> to) {
    if (to.data == nullptr) return;
    if (num_chosen_ < num_tokens_) copy_rows(call_, {{}, to, num_tokens_, 1});
    to.positions = positions_;
    copy_rows(call_, {rows_of<const void>(numbers), to, num_chosen_, 1});
  }

  void write_results() {
    const Tokens& tokens = whole_.tokens;
    if (!tokens.reduces_loss()) {
      scatter(losses_, numbers_of(tokens.loss.data, tokens.loss.dtype, tokens.positions,
                                  Tokens::kLoss, nullptr));
    }
    scatter(entropies_, numbers_of(whole_.entropy.data, whole_.entropy.dtype, whole_.positions,
                                   TokenLogprobsProblem::kEntropy, nullptr));
    TokenSum sum{tokens, num_chosen_, totals_, real_, memory_of(losses_)};
    if (stats_) {
      sum.entropies = memory_of(entropies_);
      sum.correct = correct_;
      sum.counted_out = memory_of(stats_->counted).as<int64_t>();
      sum.correct_out = memory_of(stats_->correct).as<int64_t>();
      sum.entropy_out = {memory_of(stats_->entropy), stats_->entropy.dtype, 0};
    }
    if (stats_ || tokens.reduces_loss()) call_.run(&Backend::sum_tokens, sum);
  }

  Call& call_;
  Runtime& runtime_;
  const ChunkedCall& work_;
  const TokenLogprobsProblem& whole_;
  const std::optional<TokenStats>& stats_;
  int64_t num_tokens_;
  DType real_;
  bool wants_grads_;
  int64_t budget_;
  HeadChunks head_;
  std::optional<HeadChunks> teacher_;

  // For each chosen token.
  int64_t num_chosen_ = 0;
  Memory<TokenTotals> totals_ = nullptr;
  Memory<int64_t> positions_ = nullptr;
  Memory<int64_t> ids_ = nullptr;
  Memory<bool> correct_ = nullptr;
  View losses_;
  View entropies_;
  View upstream_;
  View entropy_upstream_;
};

}  // namespace

void run_in_chunks(Call& call, const ChunkedCall& work) { ChunkLoop(call, work).run(); }

void leave_unreduced(CrossEntropyProblem& tokens, Memory<void> losses, Memory<TokenTotals> totals) {
  tokens.loss = {losses, real_dtype(tokens.logits.dtype), 0};
  make_dense(tokens.positions, Tokens::kLoss);
  if (tokens.reduction == Reduction::kMean && !tokens.has_normalizer) {
    tokens.normalizer = {totals.plus_bytes(offsetof(TokenTotals, weight)), DType::kFloat64};
    tokens.has_normalizer = true;
  }
  tokens.reduction = Reduction::kNone;
}

}  // namespace logitkit
