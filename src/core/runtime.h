// What a Context holds. Every kernel receives it.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "core/executor.h"
#include "core/fault_sites.h"
#include "core/simd_target.h"
#include "core/workspace.h"
#include "logitkit/context.h"

namespace logitkit {

// Only declared, so that adding a kernel to Backend does not recompile the other kernels.
class Backend;

struct Runtime {
  Runtime(const ContextOptions& options, std::unique_ptr<Backend> device_backend,
          SimdTarget target);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  Device device;
  void* stream;
  bool deferred_checks;
  // Set for autograd's backward calls, since the forward call has already reported any bad id.
  bool discards_faults = false;
  SimdTarget simd_target;
  std::unique_ptr<Backend> backend;
  Executor executor;
  Workspace workspace;
  std::vector<FaultSite> immediate_sites;  // The current call's. Kept here to reuse its memory.
  FaultSites deferred_sites;
  unsigned long long fault_sinks = 0;  // The count so far, which is the next sink's serial number.
  std::atomic<bool> busy{false};       // Whether a call holds the context.
};

// Throws ValueError for a context that was moved from.
Runtime& runtime_of(const Context& context);

Context context_of(std::unique_ptr<Runtime> runtime);

}  // namespace logitkit
