// A CUDA GPU as a back end. The runtime is first touched here, so the library loads without a
// driver.
#include "backend.h"

#include <cuda_runtime.h>

#include "backends/cuda/architectures.h"
#include "backends/cuda/matmul.h"
#include "backends/cuda/status.h"

namespace logitkit {
namespace cuda {

// Each is defined in its operator's file. They have no header, so that a new kernel recompiles no
// other; a wrong parameter type fails to link.
void argmax(Runtime& runtime, const ArgmaxProblem& problem);
void check_indices(Runtime& runtime, const CheckIndicesProblem& problem);
Differences compare(Runtime& runtime, const CompareProblem& problem);
void cross_entropy(Runtime& runtime, const CrossEntropyProblem& problem);
void merge_slices(Runtime& runtime, const SliceMerge& problem);
void token_logprobs(Runtime& runtime, const TokenLogprobsProblem& problem);
void id_lists(Runtime& runtime, const IdListProblem& problem);
void divergence(Runtime& runtime, const DivergenceProblem& problem);
void softmax(Runtime& runtime, const SoftmaxProblem& problem);
void choose_tokens(Runtime& runtime, const TokenChoice& problem);
void copy_rows(Runtime& runtime, const RowCopy& problem);
void sum_tokens(Runtime& runtime, const TokenSum& problem);
void lookup(Runtime& runtime, const LookupProblem& problem);
void lookup_backward(Runtime& runtime, const LookupBackwardProblem& problem);
CountedMask count_mask(Runtime& runtime, const MaskCountProblem& problem);
void move_masked(Runtime& runtime, const MaskProblem& problem);
void sample(Runtime& runtime, const SampleProblem& problem);
void finish_drafts(Runtime& runtime, const DraftProblem& problem);
void write_logprobs(Runtime& runtime, const LogprobsProblem& problem);
void topk(Runtime& runtime, const TopkProblem& problem);
void topk_backward(Runtime& runtime, const TopkBackwardProblem& problem);

namespace {

// While any stream captures a graph, CUDA refuses to allocate, unless the thread is in relaxed
// mode.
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

// Uses a stream of its own. The caller's may be capturing a graph, whose every replay would then
// clear the memory.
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

constexpr Capabilities kCapabilities{
    .name = "CUDA",
    .is_asynchronous = true,
    // A chunk needs thousands of tokens before a GPU's matmul hides the traffic of the weight.
    .chunk_budget = int64_t{1} << 30,
    .aliasing_pitch = 0,
    .half_matmul_is_compiled_for_shapes = false,
    .matmul_library = "cuBLAS"};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(int index) : Backend(kCapabilities), index_(index) {
    argmax = cuda::argmax;
    check_indices = cuda::check_indices;
    compare = cuda::compare;
    cross_entropy = cuda::cross_entropy;
    merge_slices = cuda::merge_slices;
    token_logprobs = cuda::token_logprobs;
    id_lists = cuda::id_lists;
    divergence = cuda::divergence;
    softmax = cuda::softmax;
    choose_tokens = cuda::choose_tokens;
    copy_rows = cuda::copy_rows;
    sum_tokens = cuda::sum_tokens;
    lookup = cuda::lookup;
    lookup_backward = cuda::lookup_backward;
    count_mask = cuda::count_mask;
    move_masked = cuda::move_masked;
    sample = cuda::sample;
    finish_drafts = cuda::finish_drafts;
    write_logprobs = cuda::write_logprobs;
    topk = cuda::topk;
    topk_backward = cuda::topk_backward;
  }

  void start() {
    enter();
    try {
      fault_blocks_.reset(allocate(kFaultBlocks * sizeof(FaultBlock)));
      if (!fault_blocks_) throw std::bad_alloc();
      zero_now(fault_blocks_.get(), kFaultBlocks * sizeof(FaultBlock));
    } catch (...) {
      leave();
      throw;
    }
    leave();
  }

  Allocator allocator() const override { return {allocate, deallocate}; }
  Memory<FaultBlock> fault_blocks() override { return {fault_blocks_.get(), 0}; }
  std::unique_ptr<Matmul> make_matmul(Runtime& runtime) override {
    return cuda::make_matmul(runtime);
  }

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

  void download(void* to, Memory<const void> from, size_t bytes, void* stream) override {
    auto* const queue = static_cast<cudaStream_t>(stream);
    check_status(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, queue),
                 "copy from the device");
    check_status(cudaStreamSynchronize(queue), "finish the stream's work");
  }

  void upload(Memory<void> to, const void* from, size_t bytes, void* stream) override {
    check_status(
        cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, static_cast<cudaStream_t>(stream)),
        "copy to the device");
  }

  void zero(Memory<void> memory, size_t bytes, void* stream) override {
    check_status(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(stream)),
                 "clear memory");
  }

 private:
  int index_;
  int callers_device_ = 0;
  std::unique_ptr<void, void (*)(void*)> fault_blocks_{nullptr, deallocate};
};

// Throws DeviceError if there is no such GPU, or if this build has no code for it.
std::unique_ptr<Backend> open(const ContextOptions& options) {
  const int index = options.device.index;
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
  auto backend = std::make_unique<CudaBackend>(index);
  backend->start();
  return backend;
}

// The names of the GPUs that this build has code for.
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

}  // namespace
}  // namespace cuda

extern const BackendKind kCudaBackend{cuda::open, cuda::has_matmul, cuda::device_names};

}  // namespace logitkit
