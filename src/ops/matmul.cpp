#include "ops/matmul.h"

#include <algorithm>
#include <cmath>

#include "core/matrix.h"
#include "core/text.h"

namespace logitkit {
namespace {

// One for each operand, and one for the result.
constexpr int kTiles = 3;
// Converting a tile of the largest side costs about a hundredth of multiplying it.
constexpr int64_t kLargestSide = 1024;
constexpr int64_t kSideStep = 16;

// The stride of an axis of size 1 means nothing, so it is given the value that providers expect.
template <class Void>
BasicView<Void> tidy(BasicView<Void> m) {
  if (m.shape[1] == 1) m.strides[1] = 1;
  if (m.shape[0] == 1) m.strides[0] = m.strides[1] == 1 ? m.shape[1] : 1;
  return m;
}

bool is_result(const ConstView& m) { return is_row_major(tidy(m)); }
bool is_operand(const ConstView& m) { return is_result(m) || is_result(transposed(m)); }

std::unique_ptr<Matmul> built_in_provider(const Call& call) {
  if (auto provider = call.backend().make_matmul(call.runtime())) return provider;
  if (call.capabilities().matmul_library == nullptr) {
    call.fail<DeviceError>("matmul", {},
                           text("matmul is null, and logitkit has none of its own on ",
                                call.capabilities().name, ". Pass a Matmul."));
  }
  call.fail<DeviceError>(
      "matmul", {},
      text("matmul is null, and ", call.capabilities().matmul_library,
           " was missing when logitkit was built, or is now. Install it, or pass a Matmul."));
}

}  // namespace

bool has_builtin_matmul(DeviceType device) {
  const BackendKind* kind = find_backend(device);
  return kind != nullptr && kind->has_matmul != nullptr && kind->has_matmul();
}

void copy_rows(Call& call, const RowCopy& copy) {
  if (copy.rows > 0 && copy.columns > 0) call.run(&Backend::copy_rows, copy);
}

void zero_rows(Call& call, const View& tensor) {
  const TokenRows<void> rows = rows_of(tensor);
  copy_rows(call, {{}, rows, rows.layout.count, tensor.shape[tensor.rank() - 1]});
}

void copy_matrix(Call& call, const ConstView& from, const View& to, bool accumulate) {
  const bool by_column = to.strides[0] == 1 && to.strides[1] != 1;
  const View target = by_column ? transposed(to) : to;
  copy_rows(call, {rows_of(by_column ? transposed(from) : from), rows_of(target), target.shape[0],
                   target.shape[1], accumulate});
}

TiledMatmul::TiledMatmul(Call& call, Matmul* provider, DType operands, int64_t scratch_bytes)
    : call_(call),
      built_in_(provider == nullptr ? built_in_provider(call) : nullptr),
      provider_(provider == nullptr ? built_in_.get() : provider),
      operands_(operands),
      real_(real_dtype(operands)) {
  if (!provider_->supports(real_, real_)) {
    call.fail<TypeError>("input", text(operands),
                         text("input is ", operands, ", but the matmul cannot multiply ", real_,
                              ". Pass a Matmul that can."));
  }
  const int64_t area = scratch_bytes / (kTiles * dtype_size(real_));
  const auto side = static_cast<int64_t>(std::sqrt(static_cast<double>(area)));
  side_ = std::clamp(side / kSideStep * kSideStep, kSideStep, kLargestSide);
}

void TiledMatmul::multiply(const ConstView& a, const ConstView& b, const View& out, bool accumulate,
                           Rounding rounding) {
  if (element_count(out.shape) == 0) return;
  if (a.shape[1] == 0) {
    if (!accumulate) zero_rows(call_, out);
    return;
  }
  if (is_operand(a) && is_operand(b)) {
    if (is_operand(out) && provider_->supports(operands_, out.dtype)) {
      return submit(a, b, out, accumulate);
    }
    if (rounding == Rounding::kToOperands && provider_->supports(operands_, operands_)) {
      return multiply_rounded(a, b, out, accumulate);
    }
  }
  multiply_tiles(a, b, out, accumulate);
}

void TiledMatmul::submit(const ConstView& a, const ConstView& b, const View& out, bool accumulate) {
  const auto for_provider = [&](const auto& matrix) {
    return call_.for_host_library(tidy(matrix));
  };
  void* stream = call_.runtime().stream;
  if (is_result(out))
    return provider_->multiply(
        {for_provider(a), for_provider(b), for_provider(out), accumulate, stream});
  provider_->multiply({for_provider(transposed(b)), for_provider(transposed(a)),
                       for_provider(transposed(out)), accumulate, stream});
}

// Each tile of `out` is one matmul over the whole depth, so an element is rounded to half precision
// only once before it is added to the float32 sum.
void TiledMatmul::multiply_rounded(const ConstView& a, const ConstView& b, const View& out,
                                   bool accumulate) {
  const int64_t depth = a.shape[1];
  const int64_t area = kTiles * side_ * side_ * dtype_size(real_) / dtype_size(operands_);
  const int64_t columns = std::min(out.shape[1], area / side_);
  const int64_t rows = area / columns / kSideStep * kSideStep;
  for (int64_t i = 0; i < out.shape[0]; i += rows) {
    for (int64_t j = 0; j < out.shape[1]; j += columns) {
      const View part = submatrix(out, i, j, rows, columns);
      const View rounded = tile(part.shape, operands_, 0);
      submit(submatrix(a, i, 0, rows, depth), submatrix(b, 0, j, depth, columns), rounded, false);
      copy_matrix(call_, rounded, part, accumulate);
    }
  }
}

void TiledMatmul::multiply_tiles(const ConstView& a, const ConstView& b, const View& out,
                                 bool accumulate) {
  const DType dtype = provider_->supports(operands_, real_) ? operands_ : real_;
  const bool in_place = out.dtype == real_ && is_operand(out);
  for (int64_t i = 0; i < out.shape[0]; i += side_) {
    for (int64_t j = 0; j < out.shape[1]; j += side_) {
      const View part = submatrix(out, i, j, side_, side_);
      const View sums = in_place ? part : tile(part.shape, real_, 2);
      if (accumulate && !in_place) copy_matrix(call_, part, sums);
      for (int64_t k = 0; k < a.shape[1]; k += side_) {
        const ConstView left = operand_tile(submatrix(a, i, k, side_, side_), dtype, 0);
        const ConstView right = operand_tile(submatrix(b, k, j, side_, side_), dtype, 1);
        submit(left, right, sums, accumulate || k > 0);
      }
      if (!in_place) copy_matrix(call_, sums, part);
    }
  }
}

// A converted tile is row-major or column-major like its source, so that the copy is vectorised.
ConstView TiledMatmul::operand_tile(const ConstView& part, DType dtype, int slot) {
  if (part.dtype == dtype && is_operand(part)) return part;
  const View copy = part.strides[0] == 1 ? transposed(tile(transposed(part).shape, dtype, slot))
                                         : tile(part.shape, dtype, slot);
  copy_matrix(call_, part, copy);
  return copy;
}

View TiledMatmul::tile(const Dims& shape, DType dtype, int slot) {
  const int64_t bytes = side_ * side_ * dtype_size(real_);
  if (tiles_ == nullptr) tiles_ = call_.runtime().workspace.reserve<char>(kTiles * bytes);
  return view_of(tiles_.plus(slot * bytes), dtype, shape, contiguous_strides(shape),
                 call_.runtime().device);
}

}  // namespace logitkit
