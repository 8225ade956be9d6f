// Views of memory that the caller owns.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <span>
#include <type_traits>

#include "logitkit/export.h"

namespace logitkit {

inline constexpr int kMaxRank = 8;

/// The bits of an IEEE half-precision number.
struct Float16 {
  uint16_t bits;
};

/// The bits of a bfloat16 number.
struct BFloat16 {
  uint16_t bits;
};

/// Element types. The numbers are stable. Operators that only move elements take any of them.
enum class DType : uint8_t {
  kBool = 0,
  kInt8 = 1,
  kUInt8 = 2,
  kInt16 = 3,
  kUInt16 = 4,
  kInt32 = 5,
  kUInt32 = 6,
  kInt64 = 7,
  kUInt64 = 8,
  kFloat16 = 9,
  kBFloat16 = 10,
  kFloat32 = 11,
  kFloat64 = 12,
  kComplex64 = 13,
  kComplex128 = 14,
  kFloat8 = 15,  ///< Any one-byte float format.
};

/// The name that NumPy and PyTorch give the dtype, such as "float32".
LOGITKIT_API const char* dtype_name(DType dtype) noexcept;

/// Bytes in one element.
LOGITKIT_API int dtype_size(DType dtype) noexcept;

/// The dtype of the C++ type `T`.
template <class T>
constexpr DType dtype_of() {
  using U = std::remove_cv_t<T>;
  if constexpr (std::is_same_v<U, bool>) {
    return DType::kBool;
  } else if constexpr (std::is_integral_v<U>) {
    constexpr int kLog2Size = sizeof(U) == 8 ? 3 : static_cast<int>(sizeof(U)) / 2;
    return static_cast<DType>(1 + 2 * kLog2Size + (std::is_unsigned_v<U> ? 1 : 0));
  } else if constexpr (std::is_same_v<U, Float16>) {
    return DType::kFloat16;
  } else if constexpr (std::is_same_v<U, BFloat16>) {
    return DType::kBFloat16;
  } else if constexpr (std::is_same_v<U, float>) {
    return DType::kFloat32;
  } else {
    static_assert(std::is_same_v<U, double>, "no dtype for this type: construct the View directly");
    return DType::kFloat64;
  }
}

enum class DeviceType : uint8_t { kCpu = 0, kCuda = 1, kMetal = 2 };

/// Where memory lives. The default is the CPU.
struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  static constexpr Device cuda(int index = 0) { return {DeviceType::kCuda, index}; }
  static constexpr Device metal(int index = 0) { return {DeviceType::kMetal, index}; }
  friend constexpr bool operator==(const Device&, const Device&) = default;
};

/// A shape, or strides in elements: up to kMaxRank numbers. More throw ValueError.
class LOGITKIT_API Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const int64_t> values);

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + size_; }
  int64_t operator[](int axis) const { return values_[static_cast<size_t>(axis)]; }
  int64_t& operator[](int axis) { return values_[static_cast<size_t>(axis)]; }
  void push_back(int64_t value);

  friend bool operator==(const Dims&, const Dims&) = default;

 private:
  std::array<int64_t, kMaxRank> values_{};
  int size_ = 0;
};

/// The strides of a dense row-major tensor.
LOGITKIT_API Dims contiguous_strides(const Dims& shape) noexcept;

/// A tensor in the caller's memory. Strides count elements and may be zero (in an input) or
/// negative. Operators check a view when they receive it. On Metal, `data` is a buffer's handle.
template <class Void>
struct BasicView {
  Void* data = nullptr;
  DType dtype = DType::kFloat32;
  Dims shape{};
  Dims strides{};
  Device device{};
  /// Bytes from `data` to the first element. A view can thus name a buffer and a place in it.
  int64_t offset = 0;

  int rank() const { return shape.size(); }

  /// The same view, of memory on `where`.
  BasicView on(Device where) const { return {data, dtype, shape, strides, where, offset}; }

  /// A View converts to a ConstView, as T* does to const T*.
  template <class To,
            class = std::enable_if_t<std::is_same_v<To, const void> && std::is_same_v<Void, void>>>
  operator BasicView<To>() const {  // NOLINT(google-explicit-constructor)
    return {data, dtype, shape, strides, device, offset};
  }
};

using View = BasicView<void>;
using ConstView = BasicView<const void>;

/// ConstView for a const element type, otherwise View.
template <class T>
using ViewOf = std::conditional_t<std::is_const_v<T>, ConstView, View>;

namespace detail {
LOGITKIT_API void check_container_size(size_t size, const Dims& shape);
}  // namespace detail

/// A strided view of CPU memory. For CUDA's, add `.on(Device::cuda())`.
template <class T>
ViewOf<T> view(T* data, const Dims& shape, const Dims& strides) {
  return {data, dtype_of<T>(), shape, strides};
}

/// A dense row-major view.
template <class T>
ViewOf<T> view(T* data, const Dims& shape) {
  return view(data, shape, contiguous_strides(shape));
}

/// A dense view of a whole std::vector, std::array or std::span. Throws ValueError if the shape
/// does not hold exactly the container's elements.
template <class Container, class = decltype(std::declval<Container&>().data())>
auto view(Container& values, const Dims& shape) {
  detail::check_container_size(values.size(), shape);
  return view(values.data(), shape);
}

/// A view of one number, with shape ().
template <class T, class = std::enable_if_t<std::is_arithmetic_v<T> ||
                                            std::is_same_v<std::remove_const_t<T>, Float16> ||
                                            std::is_same_v<std::remove_const_t<T>, BFloat16>>>
ViewOf<T> view(T& value) {
  return view(&value, Dims{});
}

}  // namespace logitkit
