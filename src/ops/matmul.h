// A matmul for any dtypes and strides, on top of a provider (a Matmul) that takes only some. What
// the provider cannot take is converted a tile at a time.
#pragma once

#include <cstdint>
#include <memory>

#include "logitkit/matmul.h"
#include "ops/call.h"
#include "problems/linear_cross_entropy.h"

namespace logitkit {

// The rows of a tensor whose last axis holds the columns.
template <class Void>
TokenRows<Void> rows_of(const BasicView<Void>& tensor, Memory<const int64_t> positions = nullptr) {
  const int last = tensor.rank() - 1;
  return {memory_of(tensor), tensor.dtype,
          fold_layout<1>(without_axis(tensor.shape, last), {without_axis(tensor.strides, last)}),
          tensor.strides[last], positions};
}

void copy_rows(Call& call, const RowCopy& copy);

void zero_rows(Call& call, const View& tensor);

// to = from, or to += from, for two matrices of one shape.
void copy_matrix(Call& call, const ConstView& from, const View& to, bool accumulate = false);

class TiledMatmul {
 public:
  // With half-precision operands and a float32 `out`: whether a b may be rounded to the operands'
  // dtype before it is stored or added. That is faster if the provider has no float32 result.
  enum class Rounding : uint8_t { kNone, kToOperands };

  // `provider` is null for the built-in one. Tiles take at most about `scratch_bytes`.
  TiledMatmul(Call& call, Matmul* provider, DType operands, int64_t scratch_bytes);

  // Whether the provider multiplies the operands as they are, and not widened to float32.
  bool takes_operands() const {
    return provider_->supports(operands_, operands_) || provider_->supports(operands_, real_);
  }

  void multiply(const ConstView& a, const ConstView& b, const View& out, bool accumulate,
                Rounding rounding);

 private:
  void submit(const ConstView& a, const ConstView& b, const View& out, bool accumulate);
  void multiply_rounded(const ConstView& a, const ConstView& b, const View& out, bool accumulate);
  void multiply_tiles(const ConstView& a, const ConstView& b, const View& out, bool accumulate);
  ConstView operand_tile(const ConstView& part, DType dtype, int slot);
  View tile(const Dims& shape, DType dtype, int slot);

  Call& call_;
  std::unique_ptr<Matmul> built_in_;
  Matmul* provider_;
  DType operands_;
  DType real_;
  int64_t side_;  // The side of a square tile.
  Memory<char> tiles_ = nullptr;
};

}  // namespace logitkit
