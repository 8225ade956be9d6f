// The seam between the operators and a device. An operator checks its arguments, states its work as
// a problem (src/problems/), and hands that to the Backend of its context. It never asks which
// device that is: whatever differs between devices is a field of Capabilities.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/fault.h"
#include "core/memory.h"
#include "core/runtime.h"
#include "logitkit/matmul.h"

namespace logitkit {

constexpr uint32_t dtype_bit(DType dtype) { return 1U << static_cast<int>(dtype); }

// The defaults describe the CPU, so a device keeps the CPU's tuning of the head unless it sets its
// own.
struct Capabilities {
  // As it stands in a sentence: "topk is not available on <name>".
  const char* name;
  // A dtype_bit for each dtype that the kernels lack, such as float64 or an id type. A tensor of
  // such a dtype is refused.
  uint32_t missing_dtypes = 0;
  // If false, a tensor that is not dense and row-major is refused.
  bool takes_strides = true;
  // If false, View::data is a handle: nothing adds to it, and two buffers never overlap.
  bool buffers_are_addresses = true;
  // Whether kernels may still be running when their function returns. Reading a result then stalls
  // the device, so backward calls and deferred calls avoid it.
  bool is_asynchronous = false;

  // The fused head's workspace if the caller sets none. Every chunk of tokens reads the whole
  // weight and rewrites its gradient, which takes hundreds of tokens a chunk to hide on a CPU.
  int64_t chunk_budget = int64_t{128} << 20;
  // Rows that lie a multiple of this many bytes apart compete for the same few sets of the cache,
  // so the fused head pads them. 0 if that does not matter.
  int64_t aliasing_pitch = 1024;
  // Whether a half-precision matmul compiles a kernel for each new shape, and copies operands whose
  // rows are padded. The fused head then keeps to few shapes and to dense rows.
  bool half_matmul_is_compiled_for_shapes = true;
  // The library behind make_matmul, for the message when it is missing. Null if there is none.
  const char* matmul_library = nullptr;
};

// Indices into Backend::fault_blocks. A call that waits and a deferred call use different blocks,
// so that the first never throws the second's error. The discarded block is never read.
enum FaultBlockIndex : uint8_t {
  kImmediateFaults,
  kDeferredFaults,
  kDiscardedFaults,
  kFaultBlocks
};

// One entry of a back end. Call::run calls it, and if it is unset throws DeviceError: "<name> is
// not available on <device>".
template <class Problem, class Result = void>
struct Kernel {
  const char* name;
  Result (*function)(Runtime&, const Problem&) = nullptr;

  Kernel& operator=(Result (*implementation)(Runtime&, const Problem&)) {
    function = implementation;
    return *this;
  }
};

// One device, as opened for one Context. Failures of the device throw DeviceError.
class Backend {
 public:
  explicit Backend(const Capabilities& of_device) : capabilities(of_device) {}
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  const Capabilities capabilities;

  // The source of workspace if the caller gives none. It must not capture `this`.
  virtual Allocator allocator() const = 0;
  // An array of kFaultBlocks zeroed blocks in device memory, which this object owns.
  virtual Memory<FaultBlock> fault_blocks() = 0;
  // These three run in the stream's order. `download` then waits for the stream, and `upload` has
  // read `from` when it returns.
  virtual void download(void* to, Memory<const void> from, size_t bytes, void* stream) = 0;
  virtual void upload(Memory<void> to, const void* from, size_t bytes, void* stream) = 0;
  virtual void zero(Memory<void> memory, size_t bytes, void* stream) = 0;

  // Called around each call: makes the device current on this thread, and restores the one that
  // was.
  virtual void enter() {}
  virtual void leave() noexcept {}
  // Whether work on the stream is being recorded into a graph and does not run yet.
  virtual bool is_capturing(void* /*stream*/) { return false; }
  // The matmul for one call of the fused head if the caller gives none. Null if there is none.
  virtual std::unique_ptr<Matmul> make_matmul(Runtime& /*runtime*/) { return nullptr; }

  // The kernels. A back end's constructor assigns those that it has, and the others refuse. The
  // problems are only declared here, so that a change to one recompiles only its own operator.
  Kernel<struct ArgmaxProblem> argmax{"argmax"};
  Kernel<struct CheckIndicesProblem> check_indices{"check_indices"};
  Kernel<struct CompareProblem, struct Differences> compare{"compare"};
  Kernel<struct CrossEntropyProblem> cross_entropy{"cross_entropy"};
  Kernel<struct SliceMerge> merge_slices{"merge_slices"};
  Kernel<struct TokenLogprobsProblem> token_logprobs{"token_logprobs"};
  Kernel<struct IdListProblem> id_lists{"id_lists"};
  Kernel<struct DivergenceProblem> divergence{"divergence"};
  Kernel<struct SoftmaxProblem> softmax{"softmax"};
  Kernel<struct TokenChoice> choose_tokens{"choose_tokens"};
  Kernel<struct RowCopy> copy_rows{"copy_rows"};
  Kernel<struct TokenSum> sum_tokens{"sum_tokens"};
  Kernel<struct LookupProblem> lookup{"lookup"};
  Kernel<struct LookupBackwardProblem> lookup_backward{"lookup_backward"};
  Kernel<struct MaskCountProblem, struct CountedMask> count_mask{"count_mask"};
  Kernel<struct MaskProblem> move_masked{"move_masked"};
  Kernel<struct SampleProblem> sample{"sample"};
  Kernel<struct DraftProblem> finish_drafts{"finish_drafts"};
  Kernel<struct LogprobsProblem> write_logprobs{"write_logprobs"};
  Kernel<struct TopkProblem> topk{"topk"};
  Kernel<struct TopkBackwardProblem> topk_backward{"topk_backward"};
};

// A kind of device. Each back end defines one, and src/backends/backends.cpp lists them.
struct BackendKind {
  // Throws DeviceError if the device cannot be used.
  std::unique_ptr<Backend> (*open)(const ContextOptions& options);
  // Whether Backend::make_matmul can succeed. May be null for "never".
  bool (*has_matmul)() = nullptr;
  // The names of this machine's usable devices. May be null for a device that is always there.
  std::vector<std::string> (*device_names)() = nullptr;
  // Why calls compute through the CPU, or "" if none does. May be null for "never".
  std::string (*fallback_reason)() = nullptr;
};

// Null if this build has no back end for `type`.
const BackendKind* find_backend(DeviceType type);

// Throws ValueError for an unknown device, and DeviceError for one that cannot be used.
std::unique_ptr<Backend> open_backend(const ContextOptions& options);

}  // namespace logitkit
