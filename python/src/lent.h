// What C++ borrows from the arrays' own framework: its matrix products and its collectives. Both
// are called without Python's lock, and take it.
#pragma once

#include <optional>

#include "logitkit/matmul.h"
#include "module.h"
#include "ops/vocab_parallel.h"

namespace logitkit::python {

class LentMatmul final : public Matmul {
 public:
  // `products` is the package's Products, and must outlive this.
  explicit LentMatmul(nb::handle products);

  bool supports(DType operands, DType out) const override;
  void multiply(const Product& product) override;

 private:
  nb::handle multiply_;
  bool takes_tensors_;
  bool half_to_half_;
  bool half_to_float_;
};

// `ranks` is None or the Ranks of logitkit.distributed, and must outlive the result.
std::optional<VocabularyShard> lent_shard(nb::handle ranks);

}  // namespace logitkit::python
