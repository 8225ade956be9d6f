// A Metal GPU as a back end. Its kernels' functions make launch plans, and the host launches them.
#pragma once

#include <cstdint>
#include <memory>

#include "backend.h"
#include "backends/metal/launcher.h"

namespace logitkit::metal {

enum class Route : uint8_t { kKernels, kThroughCpu };

class MetalBackend final : public Backend {
 public:
  MetalBackend(const ContextOptions& options, Route route);

  static MetalBackend& of(Runtime& runtime) { return static_cast<MetalBackend&>(*runtime.backend); }

  Allocator allocator() const override { return launcher_.allocator(); }
  Memory<FaultBlock> fault_blocks() override { return {fault_blocks_.get(), 0}; }
  void download(void* to, Memory<const void> from, size_t bytes, void* stream) override;
  void upload(Memory<void> to, const void* from, size_t bytes, void* stream) override;
  void zero(Memory<void> memory, size_t bytes, void* stream) override;

  const Launcher& launcher() const { return launcher_; }
  bool has_kernels() const { return route_ == Route::kKernels; }
  // What is bound to the slots that a dispatch does not use.
  void* spare_buffer() const { return spare_.get(); }
  // The CPU, with the threads of `caller`.
  Runtime& cpu_for(const Runtime& caller);

 private:
  Launcher launcher_;
  Route route_;
  Launcher::Buffer fault_blocks_;
  Launcher::Buffer spare_;
  Context cpu_;
};

// Each replaces some of the entries that use_cpu has set, and is defined in the file of its name.
void use_id_kernels(Backend& backend);
void use_row_kernels(Backend& backend);
void use_loss_kernels(Backend& backend);

// Compares some small calls on `device` with the CPU's. Throws an Error that names what differs.
void run_self_test(Context& device);

}  // namespace logitkit::metal
