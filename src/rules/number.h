// Conversions between the stored types and the ones that arithmetic uses. Narrowing rounds to
// nearest, ties to even, and keeps NaN.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "core/dtype.h"
#include "core/portable.h"
#include "problems/operands.h"
#include "rules/formulas.h"

namespace logitkit {

template <class Real>
LK_HOST_DEVICE constexpr Real infinity() {
  return static_cast<Real>(INFINITY);
}

template <class Real>
LK_HOST_DEVICE constexpr Real not_a_number() {
  return static_cast<Real>(NAN);
}

// std::bit_cast for both host and device.
template <class To, class From>
LK_HOST_DEVICE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
LK_HOST_DEVICE T widen(T value) {
  return value;
}

LK_HOST_DEVICE float widen(BFloat16 value) { return bits_as<float>(uint32_t{value.bits} << 16); }

LK_HOST_DEVICE float widen(Float16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t magnitude = value.bits & 0x7FFFU;
  const uint32_t rebiased = (magnitude << 13) + (magnitude >= 0x7C00 ? 224U << 23 : 112U << 23);
  const float subnormal = static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F;
  const uint32_t bits = magnitude < 0x400 ? bits_as<uint32_t>(subnormal) : rebiased;
  return bits_as<float>(bits | (value.bits & 0x8000U) << 16);
#endif
}

LK_HOST_DEVICE BFloat16 round_to_bfloat16(float value) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  const uint16_t rounded = nearest_bfloat16(bits_as<uint32_t>(value));
  return {static_cast<uint16_t>(value != value ? 0x7FC0 : rounded)};
#endif
}

LK_HOST_DEVICE Float16 round_to_float16(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const auto bits = bits_as<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFFU;
  const uint32_t normal = (magnitude - (112U << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
  const uint32_t subnormal = bits_as<uint32_t>(bits_as<float>(magnitude) + 0.5F) - 0x3F000000U;
  const uint32_t finite = magnitude < 113U << 23 ? subnormal : (normal < 0x7C00 ? normal : 0x7C00);
  return {static_cast<uint16_t>((value != value ? 0x7E00 : finite) | (bits >> 16 & 0x8000))};
#endif
}

// A half-precision result is the float result, rounded.
template <class T, class Real>
LK_HOST_DEVICE T narrow(Real value) {
  if constexpr (std::is_same_v<T, Float16>) {
    return round_to_float16(static_cast<float>(value));
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return round_to_bfloat16(static_cast<float>(value));
  } else {
    return static_cast<T>(value);
  }
}

// One element of a tensor whose float dtype is known only at run time.
template <class Real>
LK_HOST_DEVICE Real load_float(const void* data, DType dtype, int64_t offset) {
  return visit_float(dtype, [&](auto type) {
    return static_cast<Real>(widen(static_cast<const decltype(type)*>(data)[offset]));
  });
}

template <class Real>
LK_HOST_DEVICE void store_float(void* data, DType dtype, int64_t offset, Real value) {
  visit_float(dtype, [&](auto type) {
    static_cast<decltype(type)*>(data)[offset] = narrow<decltype(type)>(value);
  });
}

// One element of an integer tensor. A uint64 keeps its bits.
LK_HOST_DEVICE int64_t load_integer(const void* data, DType dtype, int64_t offset) {
  return visit_integer(dtype, [&](auto type) {
    return static_cast<int64_t>(static_cast<const decltype(type)*>(data)[offset]);
  });
}

// `offset` is ignored for a number that was given as a value.
LK_HOST_DEVICE double load_number(const NumberSource& source, int64_t offset = 0) {
  if (source.data == nullptr) return source.value;
  if (is_float(source.dtype)) return load_float<double>(source.data, source.dtype, offset);
  const int64_t integer = load_integer(source.data, source.dtype, offset);
  return source.dtype == DType::kUInt64 ? static_cast<double>(static_cast<uint64_t>(integer))
                                        : static_cast<double>(integer);
}

// Copies one element's bits, so that a selected -0 or NaN is the one that was given.
LK_HOST_DEVICE void copy_float(const void* from, int64_t from_offset, void* to, int64_t to_offset,
                               DType dtype) {
  visit_float(dtype, [&](auto type) {
    using T = decltype(type);
    static_cast<T*>(to)[to_offset] = static_cast<const T*>(from)[from_offset];
  });
}

}  // namespace logitkit
