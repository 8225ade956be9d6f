#include "backends/metal/launcher.h"

#include <functional>
#include <new>

#include "core/text.h"
#include "logitkit/error.h"

namespace logitkit::metal {

extern const char* const kSource;  // cmake/Metal.cmake writes it.

namespace {

void check(const char* failure, const char* action, const char* object) {
  if (failure == nullptr) return;
  throw DeviceError({.op = "metal", .argument = "device"},
                    text("could not ", action, " ", object, ": ", failure));
}

lk_metal_memory to_c(Memory<const void> memory) {
  return {const_cast<void*>(memory.buffer), memory.offset};
}

}  // namespace

Launcher::Launcher(const lk_metal_launcher* host)
    : host_(host != nullptr ? *host : lk_metal_launcher{}) {
  if (host_.compile == nullptr || host_.launch == nullptr || host_.allocate == nullptr ||
      host_.deallocate == nullptr || host_.upload == nullptr || host_.download == nullptr) {
    throw ValueError({.op = "Context", .argument = "metal_launcher"},
                     "a context on Metal needs a metal_launcher with all six of its functions.");
  }
}

void Launcher::compile() const {
  check(host_.compile(host_.user_data, kSource), "compile", "the kernels");
}

void Launcher::launch(const lk_metal_dispatch& dispatch) const {
  check(host_.launch(host_.user_data, &dispatch), "launch", dispatch.kernel);
}

Launcher::Buffer Launcher::allocate(size_t bytes) const {
  Buffer buffer(host_.allocate(host_.user_data, bytes), {host_});
  if (!buffer) throw std::bad_alloc();
  return buffer;
}

Allocator Launcher::allocator() const {
  return {std::bind_front(host_.allocate, host_.user_data), Deallocate{host_}};
}

void Launcher::upload(Memory<void> to, const void* from, size_t bytes) const {
  if (bytes > 0)
    check(host_.upload(host_.user_data, to_c(to), from, bytes), "copy", "to the device");
}

void Launcher::download(void* to, Memory<const void> from, size_t bytes) const {
  if (bytes == 0) return;
  check(host_.download(host_.user_data, to, to_c(from), bytes), "copy", "from the device");
}

}  // namespace logitkit::metal
