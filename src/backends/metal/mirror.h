// Copies of a problem's operands in host memory, on which a CPU kernel can run.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <vector>

#include "backends/metal/metal_backend.h"
#include "problems/operands.h"

namespace logitkit::metal {

// The lowest and the highest offset that some axes reach, in elements. By default it is one
// element.
struct Reach {
  int64_t low = 0;
  int64_t high = 0;
  bool is_empty = false;

  Reach operator+(const Reach& other) const {
    return {low + other.low, high + other.high, is_empty || other.is_empty};
  }
};

inline Reach along(int64_t size, int64_t stride = 1) {
  if (size == 0) return {.is_empty = true};
  return {std::min<int64_t>((size - 1) * stride, 0), std::max<int64_t>((size - 1) * stride, 0)};
}

template <int N>
Reach over(const Layout<N>& layout, int operand = 0) {
  Reach reach;
  for (int axis = 0; axis < layout.rank; ++axis) {
    reach = reach + along(layout.shape[axis], layout.strides[axis][operand]);
  }
  return reach;
}

class Mirror {
 public:
  explicit Mirror(Runtime& runtime) : runtime_(runtime) {}

  Runtime& runtime() const { return runtime_; }

  // These note an operand, which must outlive the mirror. It is written unless its type is const.
  template <class T>
  void add(Memory<T>& memory, int64_t element_bytes, Reach reach) {
    if (memory == nullptr) return;
    if (reach.is_empty) reach = {0, -1};
    operands_.push_back({&memory.buffer, &memory.offset, memory.offset + reach.low * element_bytes,
                         memory.offset + (reach.high + 1) * element_bytes, !std::is_const_v<T>});
  }
  template <class T>
  void add(Memory<T>& memory, Reach reach) {
    add(memory, sizeof(T), reach);
  }
  // For a struct with `data` and `dtype`.
  template <class Tensor>
  void add(Tensor& tensor, Reach reach) {
    if (tensor.data != nullptr) add(tensor.data, dtype_size(tensor.dtype), reach);
  }
  template <class Tensor>
  void add_rows(Tensor& tensor, Reach rows, int64_t size) {
    add(tensor, rows + along(size, tensor.stride));
  }
  void add(FaultSink& sink);

  // Copies all operands to the host, and points them at the copies. Those that overlap on the
  // device share one copy, so that a kernel still sees that it works in place.
  void download();
  // Copies the written operands and any fault to the device.
  void upload();

 private:
  struct Operand {
    const void** buffer;
    int64_t* offset;
    int64_t begin;  // The bytes [begin, end) of the buffer hold it.
    int64_t end;
    bool is_written;
    Memory<void> on_device = nullptr;  // These two are where `begin` is.
    const char* on_host = nullptr;
  };

  Runtime& runtime_;
  std::vector<Operand> operands_;
  std::vector<std::unique_ptr<char[]>> copies_;
  Memory<FaultBlock> device_faults_ = nullptr;
  FaultBlock faults_{};
};

}  // namespace logitkit::metal
