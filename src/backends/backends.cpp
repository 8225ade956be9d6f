// The list of back ends, and what they share.
#include "backend.h"
#include "core/device_types.h"
#include "core/text.h"
#include "logitkit/error.h"

namespace logitkit {

extern const BackendKind kCpuBackend;
extern const BackendKind kCudaBackend;
extern const BackendKind kMetalBackend;

const BackendKind* find_backend(DeviceType type) {
  if (type == DeviceType::kCpu) return &kCpuBackend;
#if LOGITKIT_WITH_CUDA
  if (type == DeviceType::kCuda) return &kCudaBackend;
#endif
  if (type == DeviceType::kMetal) return &kMetalBackend;
  return nullptr;
}

std::unique_ptr<Backend> open_backend(const ContextOptions& options) {
  const Device device = options.device;
  const BackendKind* kind = find_backend(device.type);
  if (kind != nullptr && (device.type != DeviceType::kCpu || device.index == 0)) {
    return kind->open(options);
  }
  if (kind == nullptr && device.type <= kLastDeviceType) {
    const DeviceTypeNames& missing = kDeviceTypes[static_cast<int>(device.type)];
    throw DeviceError({.op = "Context", .argument = "device", .value = text(device)},
                      text("device is ", device, ", but this logitkit was built without ",
                           missing.title, ". ", missing.how_to_build));
  }
  std::string known = "the CPU (type 0, index 0)";
  for (size_t type = 1; type < std::size(kDeviceTypes); ++type) {
    known += text(type + 1 < std::size(kDeviceTypes) ? ", " : " and ", kDeviceTypes[type].title,
                  " (type ", type, ")");
  }
  const auto type = static_cast<int64_t>(device.type);
  throw ValueError({.op = "Context", .argument = "device", .value = type},
                   text("device has type ", type, " and index ", device.index,
                        ", but logitkit serves ", known, "."));
}

Runtime::Runtime(const ContextOptions& options, std::unique_ptr<Backend> device_backend,
                 SimdTarget target)
    : device(options.device),
      stream(options.stream),
      deferred_checks(options.deferred_checks),
      simd_target(target),
      backend(std::move(device_backend)),
      executor(options.parallel_for),
      workspace(options.allocator.allocate ? options.allocator : backend->allocator(),
                backend->capabilities.buffers_are_addresses) {}

Runtime::~Runtime() = default;

}  // namespace logitkit
