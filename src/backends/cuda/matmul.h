// The fused head's matmul, through cuBLAS.
#pragma once

#include <memory>

#include "core/runtime.h"
#include "logitkit/matmul.h"

namespace logitkit::cuda {

bool has_matmul();

// The result serves one call. It is null unless has_matmul().
std::unique_ptr<Matmul> make_matmul(Runtime& runtime);

}  // namespace logitkit::cuda
