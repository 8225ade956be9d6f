#include "callbacks.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/dtype.h"
#include "interpreter_exit.h"
#include "metal.h"
#include "torch.h"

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

nb::object borrowed_tensor(const ConstView& view) {
  if (view.device.type == DeviceType::kMetal) return metal_tensor(view);
  const StableTensor stable = StableTensor::wrap(view);
  return stable ? stable.to_python() : borrowed<nb::pytorch>(view);
}

}  // namespace

PythonMatmul::PythonMatmul(nb::handle matmul)
    : multiply_(matmul.attr("multiply")),
      takes_tensors_(nb::cast<bool>(matmul.attr("takes_tensors"))),
      half_to_half_(nb::cast<bool>(matmul.attr("half_to_half"))),
      half_to_float_(nb::cast<bool>(matmul.attr("half_to_float"))) {}

bool PythonMatmul::supports(DType operands, DType out) const {
  if (operands == real_dtype(operands)) return true;
  return out == operands ? half_to_half_ : half_to_float_;
}

void PythonMatmul::multiply(const Product& product) {
  const AcquiredGil gil;
  const auto array = takes_tensors_ ? borrowed_tensor : borrowed<nb::numpy>;
  call_python(multiply_, array(product.a), array(product.b), array(product.out),
              product.accumulate);
}

VocabularyShard shard_of(nb::handle ranks) {
  const auto all_gather = [ranks](const ConstView& own, const View& all) {
    const AcquiredGil gil;
    const nb::object gather = ranks.attr("all_gather");
    call_python(gather, borrowed_tensor(own), borrowed_tensor(all));
  };
  return VocabularyShard{
      {nb::cast<int64_t>(ranks.attr("vocab_start")), nb::cast<int64_t>(ranks.attr("vocab_size"))},
      nb::cast<int>(ranks.attr("count")),
      all_gather};
}

}  // namespace logitkit::python
