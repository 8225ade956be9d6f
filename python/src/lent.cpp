#include "lent.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/dtype.h"
#include "interpreter_exit.h"

namespace logitkit::python {
namespace {

// An array of floats that points into the view's memory, and must not outlast the call.
template <class Framework>
nb::object borrowed(const ConstView& view) {
  using Code = nb::dlpack::dtype_code;
  std::array<size_t, kMaxRank> shape{};
  std::copy(view.shape.begin(), view.shape.end(), shape.begin());
  const nb::dlpack::dtype dtype{
      static_cast<uint8_t>(view.dtype == DType::kBFloat16 ? Code::Bfloat : Code::Float),
      static_cast<uint8_t>(8 * dtype_size(view.dtype)), 1};
  const int device =
      view.device.type == DeviceType::kCuda ? nb::device::cuda::value : nb::device::cpu::value;
  return nb::ndarray<Framework>(const_cast<void*>(view.data), view.rank(), shape.data(),
                                nb::handle(), view.strides.begin(), dtype, device,
                                view.device.index)
      .cast(nb::rv_policy::reference);
}

}  // namespace

LentMatmul::LentMatmul(nb::handle products)
    : multiply_(products.attr("multiply")),
      takes_tensors_(nb::cast<bool>(products.attr("takes_tensors"))),
      half_to_half_(nb::cast<bool>(products.attr("half_to_half"))),
      half_to_float_(nb::cast<bool>(products.attr("half_to_float"))) {}

bool LentMatmul::supports(DType operands, DType out) const {
  if (operands == real_dtype(operands)) return true;
  return out == operands ? half_to_half_ : half_to_float_;
}

void LentMatmul::multiply(const Product& product) {
  const PythonCallback python;
  const auto array = takes_tensors_ ? borrowed<nb::pytorch> : borrowed<nb::numpy>;
  python.call(multiply_, array(product.a), array(product.b), array(product.out),
              product.accumulate);
}

std::optional<VocabularyShard> lent_shard(nb::handle ranks) {
  if (ranks.is_none()) return {};
  const auto all_gather = [ranks](const ConstView& own, const View& all) {
    const PythonCallback python;
    const nb::object gather = ranks.attr("all_gather");
    python.call(gather, borrowed<nb::pytorch>(own), borrowed<nb::pytorch>(all));
  };
  return VocabularyShard{
      {nb::cast<int64_t>(ranks.attr("vocab_start")), nb::cast<int64_t>(ranks.attr("vocab_size"))},
      nb::cast<int>(ranks.attr("count")),
      all_gather};
}

}  // namespace logitkit::python
