// A Metal launcher on the host, which holds a plan to what a real one needs: every handle is that
// of a live buffer, every copy lies within its buffer, and a kernel writes only the buffers that
// the plan marks. candle orders its dispatches by those marks.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <metal_stdlib>
#include <mutex>

#include "kernels.h"
#include "rules/number.h"

// They are null without AddressSanitizer.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {
__attribute__((weak)) void __asan_poison_memory_region(const volatile void*, size_t);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void*, size_t);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

half::half(float value) : bits(logitkit::round_to_float16(value).bits) {}
half::operator float() const { return logitkit::widen(logitkit::Float16{bits}); }

namespace {

// New memory is filled with NaN up to this size, and beyond it stays sparse.
constexpr size_t kLargestFilled = size_t{16} << 20;

// A buffer's handle is its address, which lets the tests put ASan's fences into it.
struct Buffers {
  std::mutex mutex;
  std::map<void*, size_t> sizes;
};

Buffers& buffers() {
  static auto* const all = new Buffers;
  return *all;
}

// Whole pages, and at least one byte past the buffer.
size_t mapped_size(size_t bytes) { return (bytes / getpagesize() + 1) * getpagesize(); }

void* allocate(void* /*user_data*/, size_t bytes) {
  void* buffer = mmap(nullptr, mapped_size(bytes), PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (buffer == MAP_FAILED) return nullptr;  // NOLINT(performance-no-int-to-ptr)
  if (bytes <= kLargestFilled) std::memset(buffer, 0xFF, bytes);
  if (__asan_poison_memory_region != nullptr) {
    __asan_poison_memory_region(static_cast<char*>(buffer) + bytes, mapped_size(bytes) - bytes);
  }
  const std::lock_guard lock(buffers().mutex);
  buffers().sizes[buffer] = bytes;
  return buffer;
}

void deallocate(void* /*user_data*/, void* buffer) {
  const std::lock_guard lock(buffers().mutex);
  const size_t bytes = buffers().sizes.at(buffer);
  buffers().sizes.erase(buffer);
  if (__asan_unpoison_memory_region != nullptr) {
    __asan_unpoison_memory_region(static_cast<char*>(buffer) + bytes, mapped_size(bytes) - bytes);
  }
  munmap(buffer, mapped_size(bytes));
}

const char* launch(void* /*user_data*/, const lk_metal_dispatch* dispatch) {
  const std::lock_guard lock(buffers().mutex);
  std::map<void*, size_t> read_only;
  for (int slot = 0; slot < dispatch->buffer_count; ++slot) {
    const auto found = buffers().sizes.find(dispatch->buffers[slot]);
    if (found == buffers().sizes.end()) return "a slot holds no buffer";
    if ((dispatch->written >> slot & 1) == 0) {
      read_only.insert(*found);
    } else if (std::count(dispatch->buffers, dispatch->buffers + dispatch->buffer_count,
                          found->first) > 1) {
      return "a buffer that is written is bound twice";
    }
  }
  const auto protect = [&](int access) {
    for (const auto& [buffer, bytes] : read_only) mprotect(buffer, mapped_size(bytes), access);
  };
  protect(PROT_READ);
  const char* failure = logitkit_standin_run(dispatch);
  protect(PROT_READ | PROT_WRITE);
  return failure;
}

// A copy also takes the fenced gaps between a tensor's elements, as a blit would.
__attribute__((no_sanitize("address"))) void copy_bytes(void* to, const void* from, size_t bytes) {
  if (__asan_poison_memory_region == nullptr) {
    std::memcpy(to, from, bytes);
    return;
  }
  for (size_t i = 0; i < bytes; ++i)
    static_cast<volatile char*>(to)[i] = static_cast<const char*>(from)[i];
}

template <class Copy>
const char* checked(lk_metal_memory memory, size_t bytes, const Copy& copy) {
  const std::lock_guard lock(buffers().mutex);
  const auto found = buffers().sizes.find(memory.buffer);
  if (found == buffers().sizes.end() || memory.offset < 0 || bytes == 0 ||
      memory.offset + bytes > found->second) {
    return "the bytes do not lie within a buffer";
  }
  copy(static_cast<char*>(memory.buffer) + memory.offset);
  return nullptr;
}

const char* upload(void* /*user_data*/, lk_metal_memory to, const void* from, size_t bytes) {
  return checked(to, bytes, [&](char* address) { copy_bytes(address, from, bytes); });
}

const char* download(void* /*user_data*/, void* to, lk_metal_memory from, size_t bytes) {
  return checked(from, bytes, [&](const char* address) { copy_bytes(to, address, bytes); });
}

// The source was compiled with this library.
const char* compile(void* /*user_data*/, const char* /*source*/) { return nullptr; }

}  // namespace

extern "C" LOGITKIT_API const lk_metal_launcher* logitkit_test_launcher() {
  static constexpr lk_metal_launcher kLauncher{nullptr,    compile, launch,  allocate,
                                               deallocate, upload,  download};
  return &kLauncher;
}
