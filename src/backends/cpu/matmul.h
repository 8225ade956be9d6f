// Products by oneDNN.
#pragma once

#include <memory>

#include "core/runtime.h"
#include "logitkit/matmul.h"

namespace logitkit::cpu {

bool has_matmul();

// For one call. Null unless has_matmul.
std::unique_ptr<Matmul> make_matmul(Runtime& runtime);

}  // namespace logitkit::cpu
