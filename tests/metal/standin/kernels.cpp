// Compiles the Metal source as C++, and runs a dispatch on the fibers of the CUDA stand-in.
#include "kernels.h"

#include <cstring>
#include <metal_stdlib>
#include <mutex>
#include <string>
#include <string_view>

#include "grid.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

// NOLINTBEGIN
#define kernel
#define device
#define thread
#define threadgroup
#define constant const
// Groups run one after another, and each starts with what the previous one left.
#define LK_THREADGROUP_VARIABLE static
namespace compiled {
#include <logitkit.metal>
}
#undef kernel
#undef device
#undef thread
// NOLINTEND

namespace {

// An Apple GPU may flush subnormal numbers to zero, so the stand-in does where it can.
class FlushedSubnormals {
#ifdef __x86_64__
 public:
  FlushedSubnormals() { _mm_setcsr(before_ | 0x8040); }
  ~FlushedSubnormals() { _mm_setcsr(before_); }

 private:
  unsigned before_ = _mm_getcsr();
#endif
};

template <class Arguments, class Function>
std::string run(const lk_metal_dispatch& dispatch, Function function) {
  if (dispatch.argument_bytes != sizeof(Arguments) ||
      dispatch.buffer_count != compiled::logitkit::msl::kBufferSlots) {
    return "the arguments do not fit the kernel's signature";
  }
  if (dispatch.groups < 1 || dispatch.group_threads != compiled::logitkit::msl::kGroupThreads) {
    return "the grid does not fit the kernel";
  }
  Arguments arguments;
  std::memcpy(&arguments, dispatch.arguments, sizeof arguments);
  static std::mutex one_grid;
  const std::lock_guard lock(one_grid);
  [[maybe_unused]] const FlushedSubnormals flushed;
  return standin::run_grid(
      {static_cast<unsigned>(dispatch.groups), static_cast<unsigned>(dispatch.group_threads), 1, 0},
      [&] {
#define LK_BOUND(slot) static_cast<char*>(dispatch.buffers[slot]),
        function(LK_EACH_SLOT(LK_BOUND) arguments, blockIdx.x, gridDim.x, threadIdx.x);
      });
}

std::string run_by_name(const lk_metal_dispatch& dispatch) {
#define LK_RUN_IF_NAMED(name, Arguments)                                           \
  if (std::string_view(dispatch.kernel) == "lk_" #name) {                          \
    return run<compiled::logitkit::msl::Arguments>(dispatch, compiled::lk_##name); \
  }
  LK_METAL_KERNELS(LK_RUN_IF_NAMED)
  return "there is no such kernel";
}

}  // namespace

const char* logitkit_standin_run(const lk_metal_dispatch* dispatch) {
  thread_local std::string failure;
  failure = run_by_name(*dispatch);
  return failure.empty() ? nullptr : failure.c_str();
}
