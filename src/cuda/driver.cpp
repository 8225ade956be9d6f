#include "cuda/driver.h"

#include <cuda_runtime.h>

#include "cuda/architectures.h"
#include "cuda/status.h"

namespace logitkit::cuda {
namespace {

// While any stream captures a graph, CUDA refuses to allocate unless the thread relaxes the rule.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

void* allocate(size_t bytes) {
  const RelaxedCapture relaxed;
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    static_cast<void>(cudaGetLastError());
    return nullptr;
  }
  check_status(status, "allocate memory");
  return memory;
}

void deallocate(void* memory) {
  const RelaxedCapture relaxed;
  // It fails only when the runtime has already shut down, and the memory has gone with it.
  if (cudaFree(memory) != cudaSuccess) static_cast<void>(cudaGetLastError());
}

// On a stream of its own, because the caller's may be capturing, and a replay must not clear it.
void zero_now(void* memory, size_t bytes) {
  const RelaxedCapture relaxed;
  cudaStream_t stream = nullptr;
  check_status(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  cudaError_t status = cudaMemsetAsync(memory, 0, bytes, stream);
  if (status == cudaSuccess) status = cudaStreamSynchronize(stream);
  cudaStreamDestroy(stream);
  check_status(status, "clear the status block");
}

// As in "sm_90": ten times the major number, plus the minor one.
int compute_capability(int index) {
  int major = 0;
  int minor = 0;
  check_status(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, index),
               "describe a device");
  check_status(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, index),
               "describe a device");
  return 10 * major + minor;
}

std::string device_name(int index) {
  cudaDeviceProp properties{};
  check_status(cudaGetDeviceProperties(&properties, index), "describe a device");
  return properties.name;
}

class Driver final : public DeviceDriver {
 public:
  explicit Driver(int index) : index_(index) {}

  void start() {
    enter();
    try {
      control_.reset(allocate(sizeof(ControlBlock)));
      if (!control_) throw std::bad_alloc();
      zero_now(control_.get(), sizeof(ControlBlock));
    } catch (...) {
      leave();
      throw;
    }
    leave();
  }

  ControlBlock* control() override { return static_cast<ControlBlock*>(control_.get()); }

  void enter() override {
    check_status(cudaGetDevice(&callers_device_), "find the current device");
    if (callers_device_ != index_) check_status(cudaSetDevice(index_), "select the device");
  }

  void leave() noexcept override {
    if (callers_device_ != index_) cudaSetDevice(callers_device_);
  }

  bool is_capturing(void* stream) override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check_status(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status),
                 "query the stream");
    return status != cudaStreamCaptureStatusNone;
  }

  void download(void* to, const void* from, size_t bytes, void* stream) override {
    auto* const queue = static_cast<cudaStream_t>(stream);
    check_status(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, queue),
                 "copy from the device");
    check_status(cudaStreamSynchronize(queue), "finish the stream's work");
  }

  void upload(void* to, const void* from, size_t bytes, void* stream) override {
    check_status(
        cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, static_cast<cudaStream_t>(stream)),
        "copy to the device");
  }

  void zero(void* memory, size_t bytes, void* stream) override {
    check_status(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(stream)),
                 "clear memory");
  }

 private:
  int index_;
  int callers_device_ = 0;
  std::unique_ptr<void, void (*)(void*)> control_{nullptr, deallocate};
};

}  // namespace

std::unique_ptr<DeviceDriver> make_driver(int index) {
  const std::string name = text(Device::cuda(index));
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || index < 0 || index >= count) {
    static_cast<void>(cudaGetLastError());
    const std::string why = status != cudaSuccess
                                ? text("CUDA cannot start: ", cudaGetErrorString(status))
                                : text("the number of GPUs is ", count);
    throw DeviceError({.op = "Context", .argument = "device", .value = name},
                      text("device is ", name, ", but ", why, "."));
  }
  if (const int capability = compute_capability(index);
      !runs_on(LOGITKIT_CUDA_ARCHITECTURES, capability)) {
    throw DeviceError(
        {.op = "Context", .argument = "device", .value = name},
        text("device is ", name, " (", device_name(index), ", sm_", capability,
             "), but this logitkit was built for the CUDA architectures ",
             LOGITKIT_CUDA_ARCHITECTURES, ", none of which runs on it. ",
             capability < kOldestCapability
                 ? text("logitkit needs sm_", kOldestCapability, " or later.")
                 : text("Build it with -DCMAKE_CUDA_ARCHITECTURES=", capability, ".")));
  }
  auto driver = std::make_unique<Driver>(index);
  driver->start();
  return driver;
}

Allocator default_allocator() { return {allocate, deallocate}; }

std::vector<std::string> device_names() {
  std::vector<std::string> names;
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
    return names;
  }
  for (int index = 0; index < count; ++index) {
    if (runs_on(LOGITKIT_CUDA_ARCHITECTURES, compute_capability(index))) {
      names.push_back(device_name(index));
    }
  }
  return names;
}

}  // namespace logitkit::cuda
