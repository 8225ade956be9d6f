// For each chunk of the tokens that are not ignored: gather their hidden states, multiply, turn the
// logits into their gradient in place, and multiply that into the gradients that are wanted.
#include "ops/linear_chunks.h"

#include <algorithm>
#include <bit>
#include <cstddef>

#include "core/matrix.h"
#include "ops/cross_entropy.h"
#include "ops/matmul.h"
#include "ops/token_logprobs.h"

namespace logitkit {
namespace {

// 1 / kScratchShare of the budget is left to the matmul's tiles and the kernels' scratch.
constexpr int64_t kScratchShare = 8;
// With less, the tiles would be so small that calling the provider took much of the time.
constexpr int64_t kFewestTileBytes = int64_t{3} << 20;
// A position, an id, two results, two upstream gradients, and whether it is correct.
constexpr int64_t kBytesPerToken = 6 * 8 + 1;
// Matmuls are fastest on whole register tiles, and tensor cores need aligned rows.
constexpr int64_t kRowStep = 32;
constexpr int64_t kLineBytes = 64;
// oneDNN compiles a kernel for each shape of a half-precision matmul, and keeps about 0.7 MB for
// each. So those matmuls take few numbers of rows: the powers of two up to 16, and from there this
// many sizes between one power of two and the next, at least 16 apart. Above 128 rows that adds
// less than an eighth to the work.
constexpr int64_t kSizesPerDoubling = 8;
constexpr int64_t kSmallestSizeStep = 16;

int64_t next_standard_size(int64_t rows) {
  const auto count = static_cast<uint64_t>(rows);
  if (rows <= kSmallestSizeStep) return static_cast<int64_t>(std::bit_ceil(count));
  const int64_t step =
      std::max(kSmallestSizeStep, static_cast<int64_t>(std::bit_floor(count)) / kSizesPerDoubling);
  return ceil_div(rows, step) * step;
}

using Rounding = TiledMatmul::Rounding;
using Tokens = CrossEntropyProblem;

// One number for each token, as rows of one column.
template <class Void, int kOperands>
TokenRows<Void> numbers_of(Memory<Void> data, DType dtype, const Layout<kOperands>& all,
                           int operand, Memory<const int64_t> positions) {
  Layout<1> layout{.rank = all.rank, .count = all.count};
  for (int axis = 0; axis < all.rank; ++axis) {
    layout.shape[axis] = all.shape[axis];
    layout.strides[axis][0] = all.strides[axis][operand];
  }
  return {data, dtype, layout, 1, positions};
}

template <class Void>
BasicView<Void> as_row(const BasicView<Void>& vector) {
  return reshaped(vector, {1, vector.shape[0]}, {0, vector.strides[0]});
}

class ChunkLoop {
 public:
  ChunkLoop(Call& call, const LinearHead& head, const TokenLogprobsProblem& whole,
            const std::optional<TokenStats>& stats)
      : call_(call),
        runtime_(call.runtime()),
        head_(head),
        whole_(whole),
        stats_(stats),
        num_tokens_(whole.tokens.positions.count),
        num_classes_(head.weight.shape[0]),
        hidden_size_(head.weight.shape[1]),
        operands_(head.input.dtype),
        real_(real_dtype(operands_)),
        wants_grads_(head.grads.input || head.grads.linear_weight || head.grads.linear_bias),
        budget_(head.options.workspace_bytes.value_or(call.capabilities().chunk_budget)),
        matmul_(call, head.options.matmul, operands_, tile_bytes()) {}

  void run() {
    take_buffers();
    choose_tokens();
    const int64_t rows = balanced_rows();
    if (wants_grads_) prepare_gradients(rows < num_chosen_);
    for (int64_t first = 0; first < num_chosen_; first += rows) {
      run_chunk(first, std::min(rows, num_chosen_ - first));
    }
    finish_gradient(weight_sums_, head_.grads.linear_weight);
    finish_gradient(bias_sums_, bias_grad());
    write_results();
  }

 private:
  std::optional<View> bias_grad() const {
    return head_.grads.linear_bias ? std::optional(as_row(*head_.grads.linear_bias)) : std::nullopt;
  }

  bool keeps_few_shapes() const { return call_.capabilities().half_matmul_is_compiled_for_shapes; }

  DType logits_dtype() const { return whole_.tokens.logits.dtype; }

  // The matmul's tiles get most of the scratch, but no more than all the logits would take, so
  // that a few tokens need about as little memory as they do unfused. Rounding down to a power of
  // two keeps the tiles' shapes few.
  int64_t tile_bytes() const {
    const int64_t share = budget_ / kScratchShare / 4 * 3;
    const int64_t row_bytes = num_classes_ * dtype_size(logits_dtype());
    if (num_tokens_ > 2 * share / row_bytes) return share;
    const auto logits_bytes = static_cast<uint64_t>(num_tokens_ * row_bytes);
    return std::min(share,
                    std::max(kFewestTileBytes, static_cast<int64_t>(std::bit_floor(logits_bytes))));
  }

  // Half-precision rows stay dense on a CPU, where a provider may copy any others.
  int64_t logits_pitch(DType dtype) const {
    const int64_t size = dtype_size(dtype);
    if (keeps_few_shapes() && size == 2) return num_classes_;
    const int64_t bytes = ceil_div(num_classes_ * size, kLineBytes) * kLineBytes;
    const int64_t aliasing = call_.capabilities().aliasing_pitch;
    return (bytes + (aliasing > 0 && bytes % aliasing == 0 ? kLineBytes : 0)) / size;
  }

  // The number of rows, at least `rows`, that this call's matmuls are padded to.
  int64_t rounded_up(int64_t rows) const {
    return keeps_few_shapes() && operands_ != real_ ? next_standard_size(rows) : rows;
  }

  // The most tokens in a chunk. All ranks must use the same chunks, so this depends on nothing that
  // differs between them.
  // fits_one_chunk in python/logitkit/_head.py estimates the same, and a test compares the two.
  int64_t most_rows() const {
    const VocabularyShard* shard = head_.shard;
    const int64_t classes =
        shard != nullptr ? ceil_div(shard->slice.vocab_size, shard->num_ranks) : num_classes_;
    const int64_t logit_bytes =
        dtype_size(logits_dtype()) + (logits_dtype() != operands_ ? dtype_size(operands_) : 0);
    const int64_t row_bytes = classes * logit_bytes + 2 * kLineBytes +
                              (hidden_size_ + 1) * (dtype_size(operands_) + dtype_size(real_));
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
    Memory<char> block = nullptr;
    int64_t used = 0;
    const auto matrix = [&](int64_t rows, int64_t columns, DType dtype, bool padded = false) {
      constexpr auto kAlignment = static_cast<int64_t>(Workspace::kAlignment);
      const int64_t pitch = padded ? logits_pitch(dtype) : columns;
      const Memory<char> start = block.plus(used);
      used += ceil_div(rows * pitch * dtype_size(dtype), kAlignment) * kAlignment;
      return view_of(start, dtype, {rows, columns}, {pitch, 1}, runtime_.device);
    };
    const auto lay_out = [&] {
      const int64_t rows = most_rows();
      totals_ = memory_of(matrix(1, sizeof(TokenTotals), DType::kUInt8)).as<TokenTotals>();
      positions_ = memory_of(matrix(num_tokens_, 1, DType::kInt64)).as<int64_t>();
      ids_ = memory_of(matrix(num_tokens_, 1, DType::kInt64)).as<int64_t>();
      correct_ = memory_of(matrix(num_tokens_, 1, DType::kBool)).as<bool>();
      for (View* numbers : {&losses_, &entropies_, &upstream_, &entropy_upstream_}) {
        *numbers = matrix(num_tokens_, 1, real_);
      }
      hidden_ = matrix(rows, hidden_size_, operands_);
      hidden_grad_ = matrix(head_.grads.input ? rows : 0, hidden_size_, real_);
      ones_ = matrix(rows, 1, operands_);
      logits_ = matrix(rows, num_classes_, logits_dtype(), true);
      const bool narrows = wants_grads_ && logits_dtype() != operands_;
      logits_grad_ = narrows ? matrix(rows, num_classes_, operands_, true) : logits_;
    };
    lay_out();
    block = runtime_.workspace.reserve<char>(used);
    used = 0;
    lay_out();
  }

  // A bad id ends the call here, before any matmul or exchange with another rank.
  void choose_tokens() {
    const bool drops = !call_.capabilities().is_asynchronous ||
                       !(runtime_.deferred_checks || call_.is_capturing());
    call_.run(&Backend::choose_tokens,
              TokenChoice{whole_.tokens, drops, positions_, ids_, totals_});
    call_.finish();
    num_chosen_ = num_tokens_;
    if (!drops) return;
    runtime_.backend->download(&num_chosen_, totals_.plus_bytes(offsetof(TokenTotals, chosen)),
                               sizeof num_chosen_, runtime_.stream);
  }

  void zero(const TokenRows<void>& rows, int64_t columns) {
    copy_rows(call_, {{}, rows, rows.layout.count, columns});
  }

  void prepare_gradients(bool several_chunks) {
    const auto sums_for = [&](const std::optional<View>& grad) -> std::optional<View> {
      if (grad && num_chosen_ == 0) zero(rows_of(*grad), grad->shape[1]);
      if (!grad || grad->dtype == real_ || !several_chunks) return grad;
      return view_of(runtime_.workspace.reserve<float>(element_count(grad->shape)), real_,
                     grad->shape, contiguous_strides(grad->shape), grad->device);
    };
    weight_sums_ = sums_for(head_.grads.linear_weight);
    bias_sums_ = sums_for(bias_grad());
    if (head_.grads.input && num_chosen_ < num_tokens_) {
      zero(rows_of(*head_.grads.input), hidden_size_);
    }
    if (bias_sums_) {
      copy_rows(call_, {.to = rows_of(ones_), .rows = ones_.shape[0], .columns = 1, .filler = 1});
    }
    gather_upstream(whole_.tokens.upstream, whole_.tokens.positions, Tokens::kUpstream, upstream_);
    gather_upstream(whole_.entropy_upstream, whole_.positions,
                    TokenLogprobsProblem::kEntropyUpstream, entropy_upstream_);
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
    // The matmuls may have more rows than the chunk has tokens. The spare ones hold zeros.
    const int64_t padded =
        matmul_.takes_operands() ? std::min(rounded_up(rows), hidden_.shape[0]) : rows;
    const auto zero_spare_rows = [&](const View& matrix) {
      if (padded == rows) return;
      zero(rows_of(submatrix(matrix, rows, 0, padded - rows, matrix.shape[1])), matrix.shape[1]);
    };
    const View hidden = submatrix(hidden_, 0, 0, padded, hidden_size_);
    const View logits = submatrix(logits_, 0, 0, padded, num_classes_);
    zero_spare_rows(hidden);
    copy_rows(call_, {rows_of(head_.input, positions_.plus(first)), rows_of(hidden), rows,
                      hidden_size_, false, ids_.plus(first)});
    // The bias goes in first, so that a half-precision logit is rounded once.
    const std::optional<ConstView>& bias = head_.options.linear_bias;
    if (bias) {
      ConstView repeated = as_row(*bias);
      repeated.shape[0] = padded;
      copy_matrix(call_, repeated, logits);
    }
    matmul_.multiply(hidden, transposed(head_.weight), logits, bias.has_value(), Rounding::kNone);
    score(chunk_problem(first, rows));
    if (!wants_grads_) return;

    const View grad = submatrix(logits_grad_, 0, 0, padded, num_classes_);
    if (grad.dtype != logits.dtype) copy_matrix(call_, logits, grad);
    zero_spare_rows(grad);
    if (head_.grads.input) {
      const View hidden_grad = submatrix(hidden_grad_, 0, 0, padded, hidden_size_);
      matmul_.multiply(grad, head_.weight, hidden_grad, false, Rounding::kToOperands);
      copy_rows(call_, {rows_of<const void>(hidden_grad),
                        rows_of(*head_.grads.input, positions_.plus(first)), rows, hidden_size_,
                        false, ids_.plus(first)});
    }
    if (weight_sums_) {
      matmul_.multiply(transposed(grad), hidden, *weight_sums_, first > 0, Rounding::kToOperands);
    }
    if (bias_sums_) {
      matmul_.multiply(transposed(submatrix(ones_, 0, 0, padded, 1)), grad, *bias_sums_, first > 0,
                       Rounding::kToOperands);
    }
  }

  // The whole call's problem, with its tensors replaced by one chunk's buffers.
  TokenLogprobsProblem chunk_problem(int64_t first, int64_t rows) const {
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
    const Dims pitch{logits_.strides[0]};
    tokens.positions = fold_layout<Tokens::kOperands>(
        {rows}, {pitch, next, next, move_upstream(tokens.upstream, upstream_), pitch, Dims{}});
    chunk.positions = fold_layout<TokenLogprobsProblem::kOperands>(
        {rows}, {next, move_upstream(chunk.entropy_upstream, entropy_upstream_)});
    tokens.classes_are_inner = true;
    tokens.logits = {memory_of(logits_), logits_.dtype, 1};
    tokens.grad = {wants_grads_ ? memory_of(logits_) : nullptr, logits_.dtype, 1};
    tokens.target = {ids_.plus(first), DType::kInt64, 0};
    tokens.ids = {tokens.ids.bound, kIgnoredToken, true};
    // choose_tokens has already reported any bad id.
    tokens.faults.block = call_.backend().fault_blocks().plus(kDiscardedFaults);
    tokens.logits_are_scratch = true;
    tokens.loss = {from_first(losses_), real_, 0};
    if (tokens.reduction == Reduction::kMean && !tokens.has_normalizer) {
      tokens.normalizer = {totals_.plus_bytes(offsetof(TokenTotals, weight)), DType::kFloat64};
      tokens.has_normalizer = true;
    }
    tokens.reduction = Reduction::kNone;
    if (chunk.entropy.data != nullptr || stats_) chunk.entropy = {from_first(entropies_), real_, 0};
    if (stats_) chunk.correct = correct_.plus(first);
    return chunk;
  }

  void score(TokenLogprobsProblem chunk) {
    const Tokens tokens = chunk.tokens;
    if (head_.shard != nullptr) return run_vocab_parallel(call_, *head_.shard, tokens);
    if (!stats_) return run_token_logprobs(call_, chunk);
    chunk.tokens.loss.data = nullptr;
    chunk.tokens.grad.data = nullptr;
    run_token_logprobs(call_, chunk);
    call_.run(&Backend::cross_entropy, tokens);
  }

  void finish_gradient(const std::optional<View>& sums, const std::optional<View>& grad) {
    if (sums && sums->dtype != grad->dtype) copy_matrix(call_, *sums, *grad);
  }

  void scatter(const View& numbers, TokenRows<void> to) {
    if (to.data == nullptr) return;
    if (num_chosen_ < num_tokens_) zero(to, 1);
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
  const LinearHead& head_;
  const TokenLogprobsProblem& whole_;
  const std::optional<TokenStats>& stats_;
  int64_t num_tokens_;
  int64_t num_classes_;
  int64_t hidden_size_;
  DType operands_;
  DType real_;
  bool wants_grads_;
  int64_t budget_;
  TiledMatmul matmul_;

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

  // For each token of a chunk.
  View hidden_;
  View hidden_grad_;
  View ones_;
  View logits_;
  View logits_grad_;  // In the operands' dtype: `logits_` itself, unless they are wider.

  std::optional<View> weight_sums_;
  std::optional<View> bias_sums_;
};

}  // namespace

void run_in_chunks(Call& call, const LinearHead& head, const TokenLogprobsProblem& problem,
                   const std::optional<TokenStats>& stats) {
  ChunkLoop(call, head, problem, stats).run();
}

}  // namespace logitkit
