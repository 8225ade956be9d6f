#include "standin/runtime.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "grid.h"

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.
struct CUgraph_st {
  std::vector<std::function<void()>> steps;
};

struct CUstream_st {
  CUgraph_st pending;
  CUgraph_st* capture = nullptr;
};

namespace {

constexpr size_t kAllocationAlignment = 256;
// An allocation of this size or more is a sparse mapping, so that a test can place rows far apart.
constexpr size_t kSparseBytes = size_t{1} << 30;

std::recursive_mutex mutex;
CUstream_st default_stream;
std::set<cudaStream_t> streams{&default_stream};
std::map<void*, size_t> sparse_mappings;
int captures = 0;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
std::string kernel_failure;
bool failure_pending = false;

CUstream_st& resolve(cudaStream_t stream) { return stream != nullptr ? *stream : default_stream; }

bool capture_forbids_waiting() {
  return captures > 0 && capture_mode == cudaStreamCaptureModeGlobal;
}

cudaError_t enqueue(cudaStream_t handle, std::function<void()> step) {
  const std::lock_guard lock(mutex);
  CUstream_st& stream = resolve(handle);
  (stream.capture != nullptr ? *stream.capture : stream.pending).steps.push_back(std::move(step));
  return cudaSuccess;
}

cudaError_t drain(CUstream_st& stream) {
  for (const auto& step : std::exchange(stream.pending.steps, {})) step();
  return std::exchange(failure_pending, false) ? cudaErrorLaunchFailure : cudaSuccess;
}

}  // namespace

cudaError_t standin::launch(const cudaLaunchConfig_t& config, std::function<void()> thread) {
  const dim3 blocks = config.gridDim;
  const dim3 threads = config.blockDim;
  const bool linear = blocks.y == 1 && blocks.z == 1 && threads.y == 1 && threads.z == 1;
  if (!linear || blocks.x == 0 || blocks.x > 0x7FFFFFFFU || threads.x == 0 || threads.x > 1024) {
    return cudaErrorInvalidConfiguration;
  }
  const unsigned cluster = config.numAttrs > 0 ? config.attrs->val.clusterDim.x : 1;
  const size_t shared_bytes = config.dynamicSmemBytes;
  if (cluster == 0 || cluster > (gpu.has_clusters ? 8 : 1) || blocks.x % cluster != 0 ||
      shared_bytes > static_cast<size_t>(gpu.shared_bytes)) {
    return cudaErrorInvalidConfiguration;
  }
  return enqueue(config.stream, [=, thread = std::move(thread)] {
    const std::string error = run_grid({blocks, threads, cluster, shared_bytes}, thread);
    if (error.empty()) return;
    kernel_failure = error;
    failure_pending = true;
  });
}

const char* cudaGetErrorName(cudaError_t status) {
  constexpr const char* kNames[] = {"cudaSuccess",
                                    "cudaErrorMemoryAllocation",
                                    "cudaErrorInvalidConfiguration",
                                    "cudaErrorInvalidDevice",
                                    "cudaErrorLaunchFailure",
                                    "cudaErrorStreamCaptureUnsupported"};
  return kNames[status];
}

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorLaunchFailure ? kernel_failure.c_str() : cudaGetErrorName(status);
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* index) {
  *index = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int index) { return index == 0 ? cudaSuccess : cudaErrorInvalidDevice; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  *properties = {"host stand-in"};
  return cudaSetDevice(index);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int index) {
  const standin::Gpu& gpu = standin::gpu;
  const int values[] = {gpu.capability / 10, gpu.capability % 10, gpu.multiprocessors,
                        gpu.shared_bytes, gpu.has_clusters ? 1 : 0};
  *value = values[attribute];
  return cudaSetDevice(index);
}

cudaError_t cudaDeviceSynchronize() {
  const std::lock_guard lock(mutex);
  if (capture_forbids_waiting()) return cudaErrorStreamCaptureUnsupported;
  cudaError_t status = cudaSuccess;
  for (cudaStream_t stream : streams) {
    if (drain(*stream) != cudaSuccess) status = cudaErrorLaunchFailure;
  }
  return status;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  const std::lock_guard lock(mutex);
  if (capture_forbids_waiting()) return cudaErrorStreamCaptureUnsupported;
  if (bytes >= kSparseBytes) {
    *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*memory == MAP_FAILED) return cudaErrorMemoryAllocation;  // NOLINT(*-int-to-ptr)
    sparse_mappings[*memory] = bytes;
    return cudaSuccess;
  }
  if (posix_memalign(memory, kAllocationAlignment, bytes) != 0) return cudaErrorMemoryAllocation;
  std::memset(*memory, 0xFF, bytes);  // A float that was never written reads as NaN.
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  const std::lock_guard lock(mutex);
  if (const cudaError_t status = cudaDeviceSynchronize(); status != cudaSuccess) return status;
  if (const auto mapping = sparse_mappings.extract(memory)) {
    munmap(memory, mapping.mapped());
  } else {
    std::free(memory);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const std::lock_guard lock(mutex);
  // CUDA copies pageable memory to a staging buffer before it returns. A captured copy instead
  // reads the source again at each launch of the graph.
  if (kind == cudaMemcpyHostToDevice && resolve(stream).capture == nullptr) {
    const std::string staged(static_cast<const char*>(from), bytes);
    return enqueue(stream, [=] { std::memcpy(to, staged.data(), bytes); });
  }
  return enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  return bytes == 0 ? cudaSuccess : enqueue(stream, [=] { std::memset(memory, value, bytes); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  const std::lock_guard lock(mutex);
  *stream = *streams.insert(new CUstream_st).first;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  const cudaError_t status = drain(*stream);
  streams.erase(stream);
  delete stream;
  return status;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  if (resolve(stream).capture != nullptr || capture_forbids_waiting()) {
    return cudaErrorStreamCaptureUnsupported;
  }
  return drain(resolve(stream));
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  const std::lock_guard lock(mutex);
  if (stream == nullptr) return cudaErrorStreamCaptureUnsupported;
  stream->capture = new CUgraph_st;
  ++captures;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const std::lock_guard lock(mutex);
  *status = resolve(stream).capture != nullptr ? cudaStreamCaptureStatusActive
                                               : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::lock_guard lock(mutex);
  *graph = std::exchange(stream->capture, nullptr);
  --captures;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *executable = new CUgraph_st(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const auto& step : executable->steps) enqueue(stream, step);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cudaGraphDestroy(executable);
}
// NOLINTEND(readability-identifier-naming)
