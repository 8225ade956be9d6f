#include "ops/head_chunks.h"

#include <algorithm>
#include <bit>

#include "core/matrix.h"

namespace logitkit {
namespace {

using Rounding = TiledMatmul::Rounding;

// With less, the tiles would be so small that calling the provider took much of the time.
constexpr int64_t kFewestTileBytes = int64_t{3} << 20;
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

template <class Void>
BasicView<Void> as_row(const BasicView<Void>& vector) {
  return reshaped(vector, {1, vector.shape[0]}, {0, vector.strides[0]});
}

}  // namespace

View MatrixBlock::matrix(int64_t rows, int64_t columns, DType dtype, int64_t pitch) {
  constexpr auto kAlignment = static_cast<int64_t>(Workspace::kAlignment);
  pitch = std::max(pitch, columns);
  const View view = view_of(start.plus(used), dtype, {rows, columns}, {pitch, 1}, device);
  used += ceil_div(rows * pitch * dtype_size(dtype), kAlignment) * kAlignment;
  return view;
}

HeadChunks::HeadChunks(Call& call, const LinearHead& head, int64_t num_tokens, int64_t tile_budget)
    : call_(call),
      head_(head),
      num_tokens_(num_tokens),
      num_classes_(head.weight.shape[0]),
      hidden_size_(head.weight.shape[1]),
      operands_(head.input.dtype),
      real_(real_dtype(operands_)),
      matmul_(call, head.options.matmul, operands_, tile_bytes(tile_budget)) {}

// The tiles take no more than all the logits would, so that a few tokens need about as little
// memory as they do unfused. Rounding down to a power of two keeps the tiles' shapes few.
int64_t HeadChunks::tile_bytes(int64_t budget) const {
  const int64_t row_bytes = num_classes_ * dtype_size(head_.logits_dtype());
  if (num_tokens_ > 2 * budget / row_bytes) return budget;
  const auto logits_bytes = static_cast<uint64_t>(num_tokens_ * row_bytes);
  return std::min(budget,
                  std::max(kFewestTileBytes, static_cast<int64_t>(std::bit_floor(logits_bytes))));
}

// Half-precision rows stay dense on a CPU, where a provider may copy any others.
int64_t HeadChunks::logits_pitch(DType dtype) const {
  const int64_t size = dtype_size(dtype);
  if (keeps_few_shapes() && size == 2) return num_classes_;
  const int64_t bytes = ceil_div(num_classes_ * size, kLineBytes) * kLineBytes;
  const int64_t aliasing = call_.capabilities().aliasing_pitch;
  return (bytes + (aliasing > 0 && bytes % aliasing == 0 ? kLineBytes : 0)) / size;
}

int64_t HeadChunks::bytes_per_row() const {
  const VocabularyShard* shard = head_.shard;
  const int64_t classes =
      shard != nullptr ? ceil_div(shard->slice.vocab_size, shard->num_ranks) : num_classes_;
  const DType logits = head_.logits_dtype();
  const int64_t logit_bytes =
      dtype_size(logits) + (logits != operands_ ? dtype_size(operands_) : 0);
  return classes * logit_bytes + 2 * kLineBytes +
         (hidden_size_ + 1) * (dtype_size(operands_) + dtype_size(real_));
}

int64_t HeadChunks::rounded_up(int64_t rows) const {
  return keeps_few_shapes() && operands_ != real_ ? next_standard_size(rows) : rows;
}

void HeadChunks::lay_out(MatrixBlock& block, int64_t rows) {
  const auto logits_in = [&](DType dtype) {
    return block.matrix(rows, num_classes_, dtype, logits_pitch(dtype));
  };
  hidden_ = block.matrix(rows, hidden_size_, operands_);
  hidden_grad_ = block.matrix(head_.grads.input ? rows : 0, hidden_size_, real_);
  ones_ = block.matrix(rows, 1, operands_);
  logits_ = logits_in(head_.logits_dtype());
  logits_grad_ = head_.wants_grads() && logits_.dtype != operands_ ? logits_in(operands_) : logits_;
}

std::optional<View> HeadChunks::bias_grad() const {
  return head_.grads.linear_bias ? std::optional(as_row(*head_.grads.linear_bias)) : std::nullopt;
}

void HeadChunks::prepare_gradients(int64_t num_chosen, bool several_chunks) {
  const auto sums_for = [&](const std::optional<View>& grad) -> std::optional<View> {
    if (grad && num_chosen == 0) zero_rows(call_, *grad);
    if (!grad || grad->dtype == real_ || !several_chunks) return grad;
    return view_of(call_.runtime().workspace.reserve<float>(element_count(grad->shape)), real_,
                   grad->shape, contiguous_strides(grad->shape), grad->device);
  };
  weight_sums_ = sums_for(head_.grads.linear_weight);
  bias_sums_ = sums_for(bias_grad());
  if (head_.grads.input && num_chosen < num_tokens_) zero_rows(call_, *head_.grads.input);
  if (bias_sums_) {
    copy_rows(call_, {.to = rows_of(ones_), .rows = ones_.shape[0], .columns = 1, .filler = 1});
  }
}

// The matmuls may have more rows than the run has tokens. The spare ones hold zeros.
View HeadChunks::padded(const View& buffer, const TokenRun& run) const {
  const int64_t rows = matmul_.takes_operands() ? rounded_up(run.count) : run.count;
  return submatrix(buffer, 0, 0, rows, buffer.shape[1]);
}

void HeadChunks::zero_spare_rows(const View& matrix, const TokenRun& run) const {
  if (matrix.shape[0] == run.count) return;
  zero_rows(call_, submatrix(matrix, run.count, 0, matrix.shape[0], matrix.shape[1]));
}

View HeadChunks::logits_of(const TokenRun& run) {
  const View hidden = padded(hidden_, run);
  const View logits = padded(logits_, run);
  zero_spare_rows(hidden, run);
  copy_rows(call_, {rows_of(head_.input, run.positions), rows_of(hidden), run.count, hidden_size_,
                    false, run.ids});
  // The bias goes in first, so that a half-precision logit is rounded once.
  const std::optional<ConstView>& bias = head_.options.linear_bias;
  if (bias) {
    ConstView repeated = as_row(*bias);
    repeated.shape[0] = logits.shape[0];
    copy_matrix(call_, repeated, logits);
  }
  matmul_.multiply(hidden, transposed(head_.weight), logits, bias.has_value(), Rounding::kNone);
  return logits;
}

void HeadChunks::add_gradients(const TokenRun& run) {
  const View grad = padded(logits_grad_, run);
  if (grad.dtype != logits_.dtype) copy_matrix(call_, padded(logits_, run), grad);
  zero_spare_rows(grad, run);
  if (head_.grads.input) {
    const View hidden_grad = padded(hidden_grad_, run);
    matmul_.multiply(grad, head_.weight, hidden_grad, false, Rounding::kToOperands);
    copy_rows(call_, {rows_of<const void>(hidden_grad), rows_of(*head_.grads.input, run.positions),
                      run.count, hidden_size_, false, run.ids});
  }
  if (weight_sums_) {
    matmul_.multiply(transposed(grad), padded(hidden_, run), *weight_sums_, has_sums_,
                     Rounding::kToOperands);
  }
  if (bias_sums_) {
    matmul_.multiply(transposed(padded(ones_, run)), grad, *bias_sums_, has_sums_,
                     Rounding::kToOperands);
  }
  has_sums_ = true;
}

void HeadChunks::finish_gradients() {
  const auto finish = [&](const std::optional<View>& sums, const std::optional<View>& grad) {
    if (sums && sums->dtype != grad->dtype) copy_matrix(call_, *sums, *grad);
  };
  finish(weight_sums_, head_.grads.linear_weight);
  finish(bias_sums_, bias_grad());
}

}  // namespace logitkit
