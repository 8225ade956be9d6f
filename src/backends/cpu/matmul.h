// The CPU's built-in matmul, which is oneDNN's.
#pragma once

#include <memory>

#include "core/runtime.h"
#include "logitkit/matmul.h"

namespace logitkit::cpu {

bool has_matmul();

// A Matmul for one call of the fused head. Null unless has_matmul().
std::unique_ptr<Matmul> make_matmul(Runtime& runtime);

}  // namespace logitkit::cpu
