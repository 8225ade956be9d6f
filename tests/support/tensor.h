// A tensor for tests, on any device. Guard bytes surround it and fill the gaps between its
// elements. When it is destroyed it fails the test if a guard changed, or if an input was written
// to.
#pragma once

#include <backend.h>

#include <cstdint>
#include <vector>

#include "logitkit/tensor.h"

namespace logitkit::test {

// It is opened once and never closed, so that it outlives every tensor.
logitkit::Backend& backend_of(Device device);

// Raw memory on a device. From 1 GiB it is sparse where the device allows.
class Memory {
 public:
  Memory(Device device, size_t bytes);
  Memory(Memory&& other) noexcept;
  Memory& operator=(Memory&&) = delete;
  ~Memory();

  char* data() const { return data_; }  // On Metal, the handle.
  // Both wait for the whole device first.
  void write(size_t offset, const void* from, size_t bytes) const;
  void read(size_t offset, void* to, size_t bytes) const;
  // Under AddressSanitizer even a read of fenced bytes fails, to the 8 bytes that it tracks.
  void fence(size_t offset, size_t bytes, bool fenced) const;

 private:
  Device device_;
  size_t bytes_;
  char* data_ = nullptr;
};

struct Placement {
  Dims strides{};      // Empty for dense and row-major. They may be zero or negative.
  int64_t offset = 0;  // Elements past a 256-byte boundary.
};

class Tensor {
 public:
  // Every byte starts as 0xFF: NaN as a float, and -1 as an id.
  Tensor(Device device, DType dtype, const Dims& shape, const Placement& placement = {});
  Tensor(Tensor&&) noexcept = default;
  Tensor& operator=(Tensor&&) = delete;
  ~Tensor();

  // All in row-major order. Floats are rounded to the dtype; integers are cut to its width.
  void set(const std::vector<double>& values);
  void set_integers(const std::vector<int64_t>& values);
  void set_bytes(const std::vector<uint8_t>& bytes);
  std::vector<double> values() const;
  std::vector<int64_t> integers() const;
  std::vector<uint8_t> bytes() const;
  double item() const { return values().at(0); }

  DType dtype() const { return view_.dtype; }
  const Dims& shape() const { return view_.shape; }
  int64_t size() const { return static_cast<int64_t>(places_.size()); }

  ConstView input() const { return view_; }
  // The address of the first element, on a device that has addresses.
  void* data() const { return memory_.data() + view_.offset; }
  View output() {
    is_output_ = true;
    return view_;
  }
  // NOLINTBEGIN(google-explicit-constructor): so that a call reads as it does with real views.
  operator ConstView() const { return input(); }
  operator View() { return output(); }
  // NOLINTEND(google-explicit-constructor)

 private:
  std::vector<uint8_t> download() const;
  void fence_off_guards(bool fenced) const;

  std::vector<int64_t> places_;  // Each element's byte offset in the memory.
  std::vector<uint8_t> image_;   // What the test last wrote, guards included.
  Memory memory_;
  View view_;
  bool is_output_ = false;
};

}  // namespace logitkit::test
