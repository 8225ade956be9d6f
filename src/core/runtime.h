// What a Context holds.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>

#include "core/executor.h"
#include "core/fault.h"
#include "core/simd_target.h"
#include "core/workspace.h"
#include "logitkit/context.h"

namespace logitkit {

// Small state that lives on the device for as long as the context, and starts as zeros.
struct ControlBlock {
  // Apart, so that a call that waits never throws an earlier, deferred call's error.
  FaultBlock immediate;
  FaultBlock deferred;
  FaultBlock discarded;  // Never read.
};

// What the layers above need from a device, apart from its kernels. Failures throw DeviceError.
class DeviceDriver {
 public:
  DeviceDriver() = default;
  DeviceDriver(const DeviceDriver&) = delete;
  DeviceDriver& operator=(const DeviceDriver&) = delete;
  virtual ~DeviceDriver() = default;

  virtual ControlBlock* control() = 0;
  // Makes the device current on this thread, and puts back the one that was.
  virtual void enter() = 0;
  virtual void leave() noexcept = 0;
  virtual bool is_capturing(void* stream) = 0;
  // In stream order. `download` then waits; `upload` has read `from` when it returns.
  virtual void download(void* to, const void* from, size_t bytes, void* stream) = 0;
  virtual void upload(void* to, const void* from, size_t bytes, void* stream) = 0;
  virtual void zero(void* memory, size_t bytes, void* stream) = 0;
};

struct Runtime {
  Runtime(const ContextOptions& options, std::unique_ptr<DeviceDriver> device_driver,
          Allocator allocator, SimdTarget target)
      : device(options.device),
        stream(options.stream),
        deferred_checks(options.deferred_checks),
        simd_target(target),
        driver(std::move(device_driver)),
        executor(options.parallel_for),
        workspace(std::move(allocator)) {}

  Device device;
  void* stream;
  bool deferred_checks;
  // For autograd's backward calls, whose ids the forward call has reported on already.
  bool discards_faults = false;
  SimdTarget simd_target;
  std::unique_ptr<DeviceDriver> driver;
  Executor executor;
  Workspace workspace;
  unsigned long long fault_sinks = 0;
  std::atomic<bool> busy{false};
};

// Throws ValueError for a context that was moved from.
Runtime& runtime_of(const Context& context);

}  // namespace logitkit
