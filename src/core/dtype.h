// Predicates on dtypes, and dispatch from a run-time dtype to a C++ type.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/portable.h"
#include "logitkit/tensor.h"

namespace logitkit {

LK_HOST_DEVICE constexpr bool is_known(DType dtype) { return dtype <= DType::kFloat8; }

LK_HOST_DEVICE constexpr bool is_integer(DType dtype) {
  return dtype >= DType::kInt8 && dtype <= DType::kUInt64;
}

LK_HOST_DEVICE constexpr bool is_unsigned(DType dtype) {
  return is_integer(dtype) && static_cast<int>(dtype) % 2 == 0;
}

LK_HOST_DEVICE constexpr bool is_complex(DType dtype) {
  return dtype == DType::kComplex64 || dtype == DType::kComplex128;
}

// The four types that operators compute with.
LK_HOST_DEVICE constexpr bool is_float(DType dtype) {
  return dtype >= DType::kFloat16 && dtype <= DType::kFloat64;
}

// The type that arithmetic on T is done in.
template <class T>
using RealOf = std::conditional_t<std::is_same_v<T, double>, double, float>;

constexpr DType real_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

// Calls `visit(T{})` with the C++ type of a float dtype.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
LK_HOST_DEVICE decltype(auto) visit_float(DType dtype, Visitor&& visit) {
  switch (dtype) {
    case DType::kFloat16:
      return visit(Float16{});
    case DType::kBFloat16:
      return visit(BFloat16{});
    case DType::kFloat64:
      return visit(double{});
    default:
      return visit(float{});
  }
}

// Calls `visit(T{})` with the C++ type of an integer dtype.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
LK_HOST_DEVICE decltype(auto) visit_integer(DType dtype, Visitor&& visit) {
  switch (dtype) {
    case DType::kInt8:
      return visit(int8_t{});
    case DType::kUInt8:
      return visit(uint8_t{});
    case DType::kInt16:
      return visit(int16_t{});
    case DType::kUInt16:
      return visit(uint16_t{});
    case DType::kInt32:
      return visit(int32_t{});
    case DType::kUInt32:
      return visit(uint32_t{});
    case DType::kUInt64:
      return visit(uint64_t{});
    default:
      return visit(int64_t{});
  }
}

}  // namespace logitkit
