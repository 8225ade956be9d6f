// Where a call runs: threads, a CUDA stream or a Metal launcher, and reusable workspace.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "logitkit/export.h"
#include "logitkit/tensor.h"

struct lk_metal_launcher;  // NOLINT(readability-identifier-naming): it is in c_api.h.

namespace logitkit {

/// A host framework's threads. Calls `task(i)` once for each i in [0, count), on any threads and in
/// any order, and returns when all have returned. Tasks never throw or wait for each other.
using ParallelFor = std::function<void(int count, const std::function<void(int)>& task)>;

/// A source of workspace on the context's device. Give both functions or neither.
struct Allocator {
  /// Returns `bytes` of memory, or null, which the call reports as std::bad_alloc.
  std::function<void*(size_t bytes)> allocate{};
  /// On a GPU, work already on the context's stream may still use the memory.
  std::function<void(void* memory)> deallocate{};
};

/// New fields are only ever added at the end.
struct ContextOptions {
  Device device{};
  /// 0 means as many as the process's affinity and cgroup quota allow.
  int num_threads = 0;
  /// Replaces the built-in thread pool.
  ParallelFor parallel_for{};
  /// A cudaStream_t. Null is the default stream.
  void* stream = nullptr;
  Allocator allocator{};
  /// See Context::set_deferred_checks.
  bool deferred_checks = false;
  /// One of Info::simd_targets. Empty means the LOGITKIT_SIMD environment variable, else the best.
  std::string simd_target{};
  /// Required on Metal, and ignored elsewhere. The context keeps a copy.
  const lk_metal_launcher* metal_launcher = nullptr;
};

struct Runtime;

/// Serves one call at a time; a second, concurrent one throws ValueError. Give each calling thread
/// its own. Threads start on the first large call, and start again in a forked child.
class LOGITKIT_API Context {
 public:
  Context();
  /// Throws ValueError for a bad option, and DeviceError for a device that cannot be used.
  explicit Context(const ContextOptions& options);
  Context(Context&&) noexcept;
  Context& operator=(Context&&) noexcept;
  ~Context();

  Device device() const;
  int num_threads() const;
  void set_num_threads(int num_threads);

  /// Later calls run on `stream`. They reuse the workspace, so make it wait for the previous one.
  void set_stream(void* stream);

  /// By default a call that reads ids waits for its device and throws if one was bad. With deferred
  /// checks no call waits: a bad id gives NaN or -1 in its place, and `check` throws. A call that
  /// is captured in a CUDA graph is always deferred. Shapes and options are always checked at once.
  void set_deferred_checks(bool deferred);
  bool deferred_checks() const;

  /// Waits for the stream, then throws and forgets the first deferred error, if there is one.
  void check();

  /// Bytes of workspace that the context holds.
  size_t workspace_bytes() const;

 private:
  friend Runtime& runtime_of(const Context& context);
  friend Context context_of(std::unique_ptr<Runtime> runtime);
  std::unique_ptr<Runtime> runtime_;
};

/// What this build can do on this machine.
struct Info {
  std::string version{};
  std::string simd_target{};                ///< The one that a default Context uses.
  std::vector<std::string> simd_targets{};  ///< All that the processor runs, best first.
  int num_threads = 1;                      ///< Of a default Context.
  bool built_with_cuda = false;
  std::vector<std::string> cuda_devices{};  ///< Their names; empty without a driver or a GPU.
  /// Empty unless the kernels failed their self-test on a Metal device that this process has used.
  /// Calls on that device then compute through the CPU, and this says why.
  std::string metal_fallback{};
};

LOGITKIT_API Info info();

}  // namespace logitkit
