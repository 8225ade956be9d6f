#include "support/metal.h"

#include <dlfcn.h>

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace logitkit::test {
namespace {

// NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets any.
const char* chosen_library() { return std::getenv("LOGITKIT_METAL_LAUNCHER"); }

const lk_metal_launcher* load_launcher() {
  const std::string path = chosen_library() != nullptr ? chosen_library() : LOGITKIT_METAL_STANDIN;
  if (path.empty()) return nullptr;
  void* library = dlopen(path.c_str(), RTLD_NOW);
  void* function = library != nullptr ? dlsym(library, "logitkit_test_launcher") : nullptr;
  if (function == nullptr) throw std::runtime_error(dlerror());  // NOLINT(concurrency-mt-unsafe)
  const lk_metal_launcher* launcher = reinterpret_cast<const lk_metal_launcher* (*)()>(function)();
  if (launcher == nullptr) throw std::runtime_error(path + " found no GPU");
  return launcher;
}

}  // namespace

const lk_metal_launcher* launcher_of(Device device) {
  if (device.type != DeviceType::kMetal) return nullptr;
  static const lk_metal_launcher* const loaded = load_launcher();
  if (loaded == nullptr || device != kMetalWithoutKernels) return loaded;
  static const lk_metal_launcher without_kernels = [] {
    lk_metal_launcher launcher = *loaded;
    launcher.compile = [](void*, const char*) { return kCompilerMessage; };
    launcher.launch = [](void*, const lk_metal_dispatch*) { return "nothing was compiled"; };
    return launcher;
  }();
  return &without_kernels;
}

bool has_room_for_gigabytes(Device device) {
  return device.type != DeviceType::kMetal ||
         (device != kMetalWithoutKernels && chosen_library() == nullptr);
}

}  // namespace logitkit::test
