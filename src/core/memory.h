// How everything above the kernels names device memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/portable.h"
#include "logitkit/tensor.h"

namespace logitkit {

// Elements of type T that start `offset` bytes into a buffer. On some devices a buffer is a handle
// that cannot be added to or read through, so operators move only the offset. Kernels of a back end
// whose buffers are addresses (Capabilities::buffers_are_addresses) use it as a pointer.
template <class T>
struct Memory {
  const void* buffer;  // Null if the call has no such operand.
  int64_t offset;

  Memory() = default;
  // NOLINTNEXTLINE(google-explicit-constructor)
  LK_HOST_DEVICE Memory(std::nullptr_t) : buffer(nullptr), offset(0) {}
  LK_HOST_DEVICE Memory(const void* start, int64_t bytes) : buffer(start), offset(bytes) {}
  // Converts as pointers do: to const, and to void.
  template <class From, class = std::enable_if_t<std::is_convertible_v<From*, T*>>>
  LK_HOST_DEVICE Memory(const Memory<From>& other)  // NOLINT(google-explicit-constructor)
      : buffer(other.buffer), offset(other.offset) {}

  template <class To>
  LK_HOST_DEVICE Memory<To> as() const {
    return {buffer, offset};
  }
  LK_HOST_DEVICE Memory plus_bytes(int64_t bytes) const { return {buffer, offset + bytes}; }
  LK_HOST_DEVICE Memory plus(int64_t elements) const {
    return plus_bytes(elements * static_cast<int64_t>(sizeof(T)));
  }

  LK_HOST_DEVICE bool operator==(std::nullptr_t) const { return buffer == nullptr; }
  template <class Other>
  LK_HOST_DEVICE bool operator==(const Memory<Other>& other) const {
    return buffer == other.buffer && offset == other.offset;
  }

  LK_HOST_DEVICE T* address() const {
    return static_cast<T*>(
        static_cast<void*>(static_cast<char*>(const_cast<void*>(buffer)) + offset));
  }
  LK_HOST_DEVICE operator T*() const { return address(); }  // NOLINT(google-explicit-constructor)
  // Lets a kernel static_cast untyped memory to its element type.
  template <class To, class = std::enable_if_t<std::is_void_v<T> && !std::is_void_v<To>>>
  LK_HOST_DEVICE explicit operator To*() const {
    return static_cast<To*>(address());
  }
};

template <class Void>
Memory<Void> memory_of(const BasicView<Void>& view) {
  return {view.data, view.offset};
}

template <class T>
View view_of(Memory<T> memory, DType dtype, const Dims& shape, const Dims& strides, Device device) {
  return {const_cast<void*>(memory.buffer), dtype, shape, strides, device, memory.offset};
}

// The same buffer, offset, dtype and device under another shape.
template <class Void>
BasicView<Void> reshaped(const BasicView<Void>& view, const Dims& shape, const Dims& strides) {
  return {view.data, view.dtype, shape, strides, view.device, view.offset};
}

}  // namespace logitkit
