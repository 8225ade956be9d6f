// Reads the arguments of a fused head. Their names are those of `Names` in _head.py.
#pragma once

#include <string>

#include "callbacks.h"
#include "invocation.h"
#include "ops/linear_head.h"

namespace logitkit::python {

struct Head {
  explicit Head(Invocation& call, const HeadNames& names = {});

  // Asks for the gradient of each tensor whose flag "<name><suffix>" is set.
  void add_gradients(Invocation& call, const std::string& suffix);

  PythonMatmul matmul;
  LinearHead operands;
};

}  // namespace logitkit::python
