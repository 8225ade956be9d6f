#include "support/tensor.h"

#include <dlfcn.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "core/layout.h"
#include "rules/number.h"
#include "support/metal.h"

#if LOGITKIT_WITH_CUDA
#include "backends/cuda/status.h"
#endif

namespace logitkit::test {
namespace {

// These are null without AddressSanitizer. Apple's linker would refuse them as weak symbols.
using MarkRegion = void(const volatile void*, size_t);
MarkRegion* const kPoison =
    reinterpret_cast<MarkRegion*>(dlsym(RTLD_DEFAULT, "__asan_poison_memory_region"));
MarkRegion* const kUnpoison =
    reinterpret_cast<MarkRegion*>(dlsym(RTLD_DEFAULT, "__asan_unpoison_memory_region"));

constexpr int64_t kGuardBytes = 256;
constexpr uint8_t kGuard = 0xFF;

Dims strides_of(const Dims& shape, const Placement& placement) {
  return placement.strides.empty() ? contiguous_strides(shape) : placement.strides;
}

std::vector<int64_t> element_places(DType dtype, const Dims& shape, const Placement& placement) {
  const Layout<1> layout = fold_layout<1>(shape, {strides_of(shape, placement)});
  int64_t first = placement.offset;
  for (int axis = 0; axis < layout.rank; ++axis) {
    first -= std::min<int64_t>(layout.strides[axis][0], 0) * (layout.shape[axis] - 1);
  }
  std::vector<int64_t> places(layout.count);
  const int64_t size = dtype_size(dtype);
  const int64_t stride = layout.inner_stride(0);
  layout.for_each_run(0, layout.count, [&](int64_t at, int64_t length, Offsets<1> offsets) {
    int64_t* run = places.data() + at;
    const int64_t start = first + offsets[0];
    for (int64_t i = 0; i < length; ++i) run[i] = kGuardBytes + (start + i * stride) * size;
  });
  return places;
}

size_t image_size(const std::vector<int64_t>& places, DType dtype) {
  const int64_t last =
      places.empty() ? kGuardBytes : *std::max_element(places.begin(), places.end());
  return last + dtype_size(dtype) + kGuardBytes;
}

// Tests also queue work on CUDA streams of their own, which the null stream does not wait for.
void wait_for([[maybe_unused]] Device device) {
#if LOGITKIT_WITH_CUDA
  if (device.type == DeviceType::kCuda) cuda::check_status(cudaDeviceSynchronize(), "wait");
#endif
}

}  // namespace

logitkit::Backend& backend_of(Device device) {
  static std::mutex mutex;
  static auto& opened =
      *new std::map<std::pair<DeviceType, int>, std::unique_ptr<logitkit::Backend>>;
  const std::lock_guard lock(mutex);
  auto& backend = opened[{device.type, device.index}];
  if (!backend) backend = open_backend({.device = device, .metal_launcher = launcher_of(device)});
  return *backend;
}

Memory::Memory(Device device, size_t bytes) : device_(device), bytes_(bytes) {
  void* data = nullptr;
  if (device == Device{}) {
    data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();  // NOLINT(performance-no-int-to-ptr)
  } else {
    data = backend_of(device).allocator().allocate(bytes);
    if (data == nullptr) throw std::bad_alloc();
  }
  data_ = static_cast<char*>(data);
}

Memory::Memory(Memory&& other) noexcept
    : device_(other.device_), bytes_(other.bytes_), data_(std::exchange(other.data_, nullptr)) {}

Memory::~Memory() {
  if (data_ != nullptr && device_ == Device{}) munmap(data_, bytes_);
  if (data_ != nullptr && device_ != Device{}) backend_of(device_).allocator().deallocate(data_);
}

void Memory::write(size_t offset, const void* from, size_t bytes) const {
  wait_for(device_);
  backend_of(device_).upload({data_, static_cast<int64_t>(offset)}, from, bytes, nullptr);
  wait_for(device_);
}

void Memory::read(size_t offset, void* to, size_t bytes) const {
  wait_for(device_);
  backend_of(device_).download(to, {data_, static_cast<int64_t>(offset)}, bytes, nullptr);
}

void Memory::fence(size_t offset, size_t bytes, bool fenced) const {
  if (kPoison == nullptr) return;
  (fenced ? kPoison : kUnpoison)(data_ + offset, bytes);
}

Tensor::Tensor(Device device, DType dtype, const Dims& shape, const Placement& placement)
    : places_(element_places(dtype, shape, placement)),
      image_(image_size(places_, dtype), kGuard),
      memory_(device, image_.size()),
      // `data` is the start of the guard, so an operator that forgets the offset fails its tests.
      view_{memory_.data(), dtype,
            shape,          strides_of(shape, placement),
            device,         places_.empty() ? kGuardBytes : places_[0]} {
  memory_.write(0, image_.data(), image_.size());
  fence_off_guards(true);
}

Tensor::~Tensor() {
  if (memory_.data() == nullptr) return;
  try {
    std::vector<uint8_t> found = download();
    const size_t size = dtype_size(dtype());
    for (size_t i = 0; is_output_ && i < places_.size(); ++i) {
      std::memcpy(&found[places_[i]], &image_[places_[i]], size);
    }
    EXPECT_TRUE(found == image_) << (is_output_ ? "a guard" : "an input") << " was overwritten";
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
  fence_off_guards(false);
}

void Tensor::fence_off_guards(bool fenced) const {
  memory_.fence(0, image_.size(), fenced);
  if (!fenced || kPoison == nullptr) return;
  const int64_t size = dtype_size(dtype());
  for (size_t begin = 0, end = 1; begin < places_.size(); begin = end++) {
    while (end < places_.size() && places_[end] == places_[end - 1] + size) ++end;
    memory_.fence(places_[begin], (end - begin) * size, false);
  }
}

std::vector<uint8_t> Tensor::download() const {
  std::vector<uint8_t> found(image_.size());
  memory_.read(places_.empty() ? 0 : places_[0], found.data(), 0);  // Waits with the fence up.
  fence_off_guards(false);
  memory_.read(0, found.data(), found.size());
  fence_off_guards(true);
  return found;
}

void Tensor::set_bytes(const std::vector<uint8_t>& bytes) {
  const size_t size = dtype_size(dtype());
  ASSERT_EQ(bytes.size(), places_.size() * size);
  const uint8_t* from = bytes.data();
  for (const int64_t place : places_) {
    std::memcpy(image_.data() + place, from, size);
    from += size;
  }
  fence_off_guards(false);
  memory_.write(0, image_.data(), image_.size());
  fence_off_guards(true);
}

void Tensor::set(const std::vector<double>& values) {
  if (!is_float(dtype())) return set_integers({values.begin(), values.end()});
  std::vector<uint8_t> bytes(values.size() * dtype_size(dtype()));
  int64_t i = 0;
  for (const double value : values) store_float(bytes.data(), view_.dtype, i++, value);
  set_bytes(bytes);
}

void Tensor::set_integers(const std::vector<int64_t>& values) {
  const size_t size = dtype_size(dtype());
  ASSERT_LE(size, sizeof(int64_t));
  std::vector<uint8_t> bytes(values.size() * size);
  for (size_t i = 0; i < values.size(); ++i) std::memcpy(&bytes[i * size], &values[i], size);
  set_bytes(bytes);
}

std::vector<uint8_t> Tensor::bytes() const {
  const std::vector<uint8_t> found = download();
  const size_t size = dtype_size(dtype());
  std::vector<uint8_t> bytes(places_.size() * size);
  uint8_t* to = bytes.data();
  for (const int64_t place : places_) {
    std::memcpy(to, found.data() + place, size);
    to += size;
  }
  return bytes;
}

std::vector<int64_t> Tensor::integers() const {
  const std::vector<uint8_t> found = bytes();
  const DType as = dtype() == DType::kBool ? DType::kUInt8 : dtype();
  std::vector<int64_t> integers(places_.size());
  int64_t i = 0;
  for (int64_t& integer : integers) integer = load_integer(found.data(), as, i++);
  return integers;
}

std::vector<double> Tensor::values() const {
  if (!is_float(dtype())) {
    const std::vector<int64_t> whole = integers();
    return {whole.begin(), whole.end()};
  }
  const std::vector<uint8_t> found = bytes();
  std::vector<double> values(places_.size());
  int64_t i = 0;
  for (double& value : values) value = load_float<double>(found.data(), view_.dtype, i++);
  return values;
}

}  // namespace logitkit::test
