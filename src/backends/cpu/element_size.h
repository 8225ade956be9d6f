// Dispatch on an element's size, for kernels that copy elements without interpreting them.
#pragma once

#include <cstdint>
#include <type_traits>

namespace logitkit::cpu {

inline constexpr bool is_element_size(int64_t bytes) {
  return bytes > 0 && bytes <= 16 && (bytes & (bytes - 1)) == 0;
}

// Calls `visit(size)` with `bytes` as a compile-time constant, so that a memcpy is a single move.
template <class Visitor>
void visit_element_size(int64_t bytes, const Visitor& visit) {
  switch (bytes) {
    case 1:
      return visit(std::integral_constant<int64_t, 1>{});
    case 2:
      return visit(std::integral_constant<int64_t, 2>{});
    case 4:
      return visit(std::integral_constant<int64_t, 4>{});
    case 8:
      return visit(std::integral_constant<int64_t, 8>{});
    default:
      return visit(std::integral_constant<int64_t, 16>{});
  }
}

}  // namespace logitkit::cpu
