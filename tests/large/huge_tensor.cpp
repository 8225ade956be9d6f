#include "large/huge_tensor.h"

#include <algorithm>

#include "core/layout.h"

namespace logitkit::test {

HugeTensor::HugeTensor(Device device, DType dtype, const Dims& shape)
    : view_{nullptr, dtype, shape, contiguous_strides(shape), device}, memory_(device, bytes()) {
  view_.data = memory_.data();
  if (device != Device{}) fill_bytes(0);  // The host's fresh pages are zeros already.
}

size_t HugeTensor::bytes() const { return element_count(view_.shape) * dtype_size(view_.dtype); }

void HugeTensor::fill_bytes(uint8_t byte) const {
  const std::vector<uint8_t> piece(size_t{1} << 20, byte);
  for (size_t at = 0; at < bytes(); at += piece.size()) {
    memory_.write(at, piece.data(), std::min(piece.size(), bytes() - at));
  }
}

void HugeTensor::set(int64_t first, const std::vector<double>& values) const {
  Tensor staged(Device{}, view_.dtype, {std::ssize(values)});
  staged.set(values);
  const std::vector<uint8_t> bytes = staged.bytes();
  memory_.write(first * dtype_size(view_.dtype), bytes.data(), bytes.size());
}

std::vector<double> HugeTensor::values(int64_t first, int64_t count) const {
  std::vector<uint8_t> bytes(count * dtype_size(view_.dtype));
  memory_.read(first * dtype_size(view_.dtype), bytes.data(), bytes.size());
  Tensor staged(Device{}, view_.dtype, {count});
  staged.set_bytes(bytes);
  return staged.values();
}

std::vector<double> HugeTensor::values_at(const std::vector<int64_t>& places) const {
  std::vector<double> found(places.size());
  for (size_t i = 0; i < places.size(); ++i) found[i] = values(places[i], 1)[0];
  return found;
}

}  // namespace logitkit::test
