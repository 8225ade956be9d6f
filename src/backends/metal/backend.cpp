// Opens a Metal device. No Apple GPU has run these kernels during development, so the first context
// on each device tests them, and if they fail, every context on it computes through the CPU.
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "backends/metal/metal_backend.h"
#include "backends/metal/through_cpu.h"
#include "core/text.h"
#include "logitkit/error.h"

namespace logitkit {
namespace metal {
namespace {

constexpr Capabilities kCapabilities{
    .name = "Metal",
    .missing_dtypes = dtype_bit(DType::kFloat64) | dtype_bit(DType::kComplex128),
    .buffers_are_addresses = false,
    .is_asynchronous = true,
    // A laptop's GPU shares its memory with every other program.
    .chunk_budget = int64_t{256} << 20,
    .aliasing_pitch = 0,
    .half_matmul_is_compiled_for_shapes = false};

// For each device that has been tested, why its kernels failed, or "" if they passed. The lock is
// not held during a test, whose launcher may wait for a lock of its own, such as Python's.
struct Verdicts {
  std::mutex mutex;
  std::map<int, std::string> failures;
};

Verdicts& verdicts() {
  static auto* const all = new Verdicts;
  return *all;
}

std::optional<std::string> known_failure(int index) {
  const std::lock_guard lock(verdicts().mutex);
  const auto found = verdicts().failures.find(index);
  return found == verdicts().failures.end() ? std::nullopt : std::optional(found->second);
}

// Returns "" if the route passes.
std::string failure_of(const ContextOptions& given, Route route) {
  const ContextOptions options{
      .device = given.device, .num_threads = 1, .metal_launcher = given.metal_launcher};
  try {
    Context device = context_of(std::make_unique<Runtime>(
        options, std::make_unique<MetalBackend>(options, route), supported_simd_targets()[0]));
    run_self_test(device);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

std::string test_device(const ContextOptions& options) {
  std::string failure = failure_of(options, Route::kKernels);
  // The verdict lasts as long as the process, so a passing trouble of the host's must not decide
  // it.
  if (!failure.empty()) failure = failure_of(options, Route::kKernels);
  if (const std::string also = failure.empty() ? "" : failure_of(options, Route::kThroughCpu);
      !also.empty()) {
    throw DeviceError(
        {.op = "Context", .argument = "device", .value = text(options.device)},
        text("device is ", options.device, ", where the kernels failed their self-test (", failure,
             "), and so did computing through the CPU (", also, ")."));
  }
  const std::lock_guard lock(verdicts().mutex);
  return verdicts().failures.emplace(options.device.index, failure).first->second;
}

std::unique_ptr<Backend> open(const ContextOptions& options) {
  static_cast<void>(Launcher(options.metal_launcher));  // A bad option is no failure of the device.
  std::optional<std::string> failure = known_failure(options.device.index);
  if (!failure) failure = test_device(options);
  return std::make_unique<MetalBackend>(options,
                                        failure->empty() ? Route::kKernels : Route::kThroughCpu);
}

std::string fallback_reason() {
  const std::lock_guard lock(verdicts().mutex);
  std::string reasons;
  for (const auto& [index, failure] : verdicts().failures) {
    if (failure.empty()) continue;
    reasons += text(reasons.empty() ? "" : "\n", "The kernels failed their self-test on ",
                    Device::metal(index),
                    ", so logitkit computes through the CPU there, which is slower. ", failure);
  }
  return reasons;
}

}  // namespace

MetalBackend::MetalBackend(const ContextOptions& options, Route route)
    : Backend(kCapabilities),
      launcher_(options.metal_launcher),
      route_(route),
      fault_blocks_(launcher_.allocate(kFaultBlocks * sizeof(FaultBlock))),
      spare_(launcher_.allocate(sizeof(int64_t))),
      cpu_({.parallel_for = options.parallel_for, .simd_target = options.simd_target}) {
  const FaultBlock empty[kFaultBlocks]{};
  launcher_.upload({fault_blocks_.get(), 0}, empty, sizeof empty);
  use_cpu(*this);
  if (!has_kernels()) return;
  launcher_.compile();
  use_id_kernels(*this);
  use_row_kernels(*this);
  use_loss_kernels(*this);
}

void MetalBackend::download(void* to, Memory<const void> from, size_t bytes, void* /*stream*/) {
  launcher_.download(to, from, bytes);
}

void MetalBackend::upload(Memory<void> to, const void* from, size_t bytes, void* /*stream*/) {
  launcher_.upload(to, from, bytes);
}

// A destructor clears a fault block through this, so that much must not allocate.
void MetalBackend::zero(Memory<void> memory, size_t bytes, void* /*stream*/) {
  static constexpr FaultBlock kEmpty{};
  if (bytes <= sizeof kEmpty) return launcher_.upload(memory, &kEmpty, bytes);
  launcher_.upload(memory, std::vector<char>(bytes).data(), bytes);
}

Runtime& MetalBackend::cpu_for(const Runtime& caller) {
  cpu_.set_num_threads(caller.executor.num_threads());
  return runtime_of(cpu_);
}

}  // namespace metal

extern const BackendKind kMetalBackend{.open = metal::open,
                                       .fallback_reason = metal::fallback_reason};

}  // namespace logitkit
