// One head's matmuls for a chunk of tokens at a time, with the buffers that they need.
#pragma once

#include <cstdint>
#include <optional>

#include "ops/linear_head.h"
#include "ops/matmul.h"

namespace logitkit {

// Lays matrices out in one block of workspace. With a null block it only counts their bytes.
struct MatrixBlock {
  Device device;
  Memory<char> start = nullptr;
  int64_t used = 0;

  View matrix(int64_t rows, int64_t columns, DType dtype, int64_t pitch = -1);
};

// Some of the tokens that TokenChoice has listed.
struct TokenRun {
  Memory<const int64_t> positions;
  Memory<const int64_t> ids;
  int64_t count;
};

class HeadChunks {
 public:
  // The matmul's tiles take at most `tile_budget` bytes.
  HeadChunks(Call& call, const LinearHead& head, int64_t num_tokens, int64_t tile_budget);

  // The buffers' size for each token of a chunk. It is the same on all ranks of a sharded head.
  int64_t bytes_per_row() const;
  // The number of rows, at least `rows`, that this head's matmuls are padded to.
  int64_t rounded_up(int64_t rows) const;
  void lay_out(MatrixBlock& block, int64_t rows);

  // Call it before the first chunk. `num_chosen` tokens go into the matmuls.
  void prepare_gradients(int64_t num_chosen, bool several_chunks);
  // Computes the run's logits, into a buffer that the next call reuses.
  View logits_of(const TokenRun& run);
  // Adds to the gradients, once that buffer has been overwritten with the logits' gradient.
  void add_gradients(const TokenRun& run);
  void finish_gradients();

 private:
  bool keeps_few_shapes() const { return call_.capabilities().half_matmul_is_compiled_for_shapes; }
  int64_t tile_bytes(int64_t budget) const;
  int64_t logits_pitch(DType dtype) const;
  std::optional<View> bias_grad() const;
  View padded(const View& buffer, const TokenRun& run) const;
  void zero_spare_rows(const View& matrix, const TokenRun& run) const;

  Call& call_;
  const LinearHead& head_;
  int64_t num_tokens_;
  int64_t num_classes_;
  int64_t hidden_size_;
  DType operands_;
  DType real_;
  TiledMatmul matmul_;

  // For each token of a chunk.
  View hidden_;
  View hidden_grad_;
  View ones_;
  View logits_;
  View logits_grad_;  // In the operands' dtype: `logits_` itself, unless they are wider.

  std::optional<View> weight_sums_;
  std::optional<View> bias_sums_;
  bool has_sums_ = false;  // Whether a chunk has written those two.
};

}  // namespace logitkit
