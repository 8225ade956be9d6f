// Products by their definition, on any device. It fails the test if a Product breaks its contract.
#pragma once

#include <array>
#include <cstdint>
#include <set>

#include "logitkit/matmul.h"

namespace logitkit::test {

class PlainMatmul final : public Matmul {
 public:
  // Which results it offers for half-precision operands.
  explicit PlainMatmul(bool half_to_half = true, bool half_to_float = true)
      : half_to_half_(half_to_half), half_to_float_(half_to_float) {}

  // On a real GPU it works on a copy in host memory, which a graph cannot record.
  static bool is_capturable();

  bool supports(DType operands, DType out) const override;
  void multiply(const Product& product) override;

  int64_t multiplications() const { return multiplications_; }
  // How many different (M, N, K) it has been given.
  size_t distinct_shapes() const { return shapes_.size(); }

 private:
  bool half_to_half_;
  bool half_to_float_;
  int64_t multiplications_ = 0;
  std::set<std::array<int64_t, 3>> shapes_;
};

}  // namespace logitkit::test
