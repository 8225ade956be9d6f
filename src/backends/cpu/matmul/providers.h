// The libraries that supply the CPU's built-in matmul. cmake/Matmul.cmake chooses at most one.
#pragma once

#include <memory>

#include "core/runtime.h"
#include "logitkit/matmul.h"

namespace logitkit::cpu {

// Whether the build chose that library, and this machine has it.
bool has_cblas();
bool has_onednn();

std::unique_ptr<Matmul> make_cblas();
std::unique_ptr<Matmul> make_onednn(int num_threads);

inline bool has_matmul() { return has_cblas() || has_onednn(); }

// A Matmul for one call of the fused head. Null unless has_matmul().
inline std::unique_ptr<Matmul> make_matmul(Runtime& runtime) {
  if (has_cblas()) return make_cblas();
  return has_onednn() ? make_onednn(runtime.executor.num_threads()) : nullptr;
}

}  // namespace logitkit::cpu
