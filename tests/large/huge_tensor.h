// A dense tensor of gigabytes, of which a test writes and reads a few places. The rest is zeros.
#pragma once

#include <cstdint>
#include <vector>

#include "support/backend.h"

namespace logitkit::test {

// In half precision this element also lies 2^32 bytes from the first.
inline constexpr int64_t kMark = int64_t{1} << 31;

class HugeTensor {
 public:
  HugeTensor(Device device, DType dtype, const Dims& shape);

  void fill_bytes(uint8_t byte) const;
  // From the row-major index `first` on.
  void set(int64_t first, const std::vector<double>& values) const;
  std::vector<double> values(int64_t first, int64_t count) const;
  std::vector<double> values_at(const std::vector<int64_t>& places) const;

  // NOLINTBEGIN(google-explicit-constructor): so that a call reads as it does with real views.
  operator ConstView() const { return view_; }
  operator View() const { return view_; }
  // NOLINTEND(google-explicit-constructor)

 private:
  size_t bytes() const;

  View view_;
  Memory memory_;
};

}  // namespace logitkit::test
