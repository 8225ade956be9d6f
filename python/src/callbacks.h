// Calls back into the arrays' own framework while an operator runs: for its matmul and for its
// collectives. Both take the GIL.
#pragma once

#include <optional>

#include "logitkit/matmul.h"
#include "module.h"
#include "ops/vocab_parallel.h"

namespace logitkit::python {

class PythonMatmul final : public Matmul {
 public:
  // `matmul` is a Matmul of the package (_head.py).
  explicit PythonMatmul(nb::handle matmul);

  bool supports(DType operands, DType out) const override;
  void multiply(const Product& product) override;

 private:
  nb::object multiply_;
  bool takes_tensors_;
  bool half_to_half_;
  bool half_to_float_;
};

// `ranks` is a Ranks of logitkit.distributed, and must outlive the result.
VocabularyShard shard_of(nb::handle ranks);

}  // namespace logitkit::python
