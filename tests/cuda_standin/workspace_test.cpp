// How often a CUDA call asks for workspace.
#include <set>
#include <string_view>

#include "c_api/entry.h"
#include "core/runtime.h"
#include "stress/c_context.h"

namespace {
// Where each request was placed. A kernel that runs twice, as for the two parts of a complex
// gradient, gets the same place again.
std::set<const void*> requests;
bool is_counting = false;
}  // namespace

// The linker sends the calls of Workspace::reserve_bytes here. Counting only the allocator's calls
// would miss small requests, which share one block.
using Reserve = logitkit::Memory<void>(logitkit::Workspace*, size_t);
Reserve real_reserve asm("__real__ZN8logitkit9Workspace13reserve_bytesEm");
Reserve counted_reserve asm("__wrap__ZN8logitkit9Workspace13reserve_bytesEm");

logitkit::Memory<void> counted_reserve(logitkit::Workspace* workspace, size_t bytes) {
  const logitkit::Memory<void> memory = real_reserve(workspace, bytes);
  if (is_counting) requests.insert(memory.address());
  return memory;
}

namespace logitkit::test {
namespace {

// These chain several kernels, and keep the results of one in the workspace for the next. Some
// learn their sizes from the device on the way.
bool chains_kernels(std::string_view op) {
  static const std::set<std::string_view> names{"index",
                                                "index_backward",
                                                "masked_select_backward",
                                                "sample_with_logprobs",
                                                "sample_requests",
                                                "sampler",
                                                "token_logprobs",
                                                "token_logprobs_backward",
                                                "divergence",
                                                "divergence_with_grad",
                                                "verify_draft"};
  return op.starts_with("linear_") || names.contains(op);
}

Backend cuda_backend() { return {"cuda", DeviceType::kCuda}; }

TEST(CudaWorkspace, AnOperatorOfOneKernelMakesOneRequest) {
  size_t most = 0;
  for (const COperator& op : c_operators()) {
    for (int seed = 0; seed < 8 && !chains_kernels(op.name); ++seed) {
      const Trial trial(op, Device::cuda(), TrialKind::kValid, seed);
      const CContext context(cuda_backend(), 1);
      requests.clear();
      is_counting = true;
      EXPECT_EQ(context.run(trial).status, LK_OK) << trial.describe();
      is_counting = false;
      EXPECT_LE(requests.size(), 1) << trial.describe();
      most = std::max(most, requests.size());
    }
  }
  EXPECT_EQ(most, 1);
}

// Python gives the workspace back to torch after every call.
TEST(CudaWorkspace, ARepeatedChainOfKernelsAsksTheAllocatorOnce) {
  for (const COperator& op : c_operators()) {
    if (!chains_kernels(op.name)) continue;
    const Trial trial(op, Device::cuda(), TrialKind::kValidAndLarge, 0);
    CContext context(cuda_backend(), 1);
    ASSERT_EQ(trial.run(context.get()), LK_OK) << trial.describe();
    runtime_of(context.get()->context).workspace.release();
    context.fail_allocation(1);
    EXPECT_EQ(context.run(trial).status, LK_OK) << trial.describe();
  }
}

}  // namespace
}  // namespace logitkit::test
