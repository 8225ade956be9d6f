// The CPU as a back end.
#include "backend.h"

#include <cstdlib>
#include <cstring>

#include "backends/cpu/matmul/providers.h"

namespace logitkit {
namespace cpu {

// Each is defined in its operator's file. Only this file calls them, so they need no header. A
// wrong parameter type fails to link.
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

class CpuBackend final : public Backend {
 public:
  CpuBackend() : Backend({.name = "the CPU", .matmul_library = "oneDNN or CBLAS"}) {
    argmax = cpu::argmax;
    check_indices = cpu::check_indices;
    compare = cpu::compare;
    cross_entropy = cpu::cross_entropy;
    merge_slices = cpu::merge_slices;
    token_logprobs = cpu::token_logprobs;
    id_lists = cpu::id_lists;
    divergence = cpu::divergence;
    softmax = cpu::softmax;
    choose_tokens = cpu::choose_tokens;
    copy_rows = cpu::copy_rows;
    sum_tokens = cpu::sum_tokens;
    lookup = cpu::lookup;
    lookup_backward = cpu::lookup_backward;
    count_mask = cpu::count_mask;
    move_masked = cpu::move_masked;
    sample = cpu::sample;
    finish_drafts = cpu::finish_drafts;
    write_logprobs = cpu::write_logprobs;
    topk = cpu::topk;
    topk_backward = cpu::topk_backward;
  }

  Allocator allocator() const override {
    return {[](size_t bytes) { return std::malloc(bytes); },
            [](void* memory) { std::free(memory); }};
  }
  Memory<FaultBlock> fault_blocks() override { return {fault_blocks_, 0}; }
  void download(void* to, Memory<const void> from, size_t bytes, void* /*stream*/) override {
    std::memcpy(to, from, bytes);
  }
  void upload(Memory<void> to, const void* from, size_t bytes, void* /*stream*/) override {
    std::memcpy(to, from, bytes);
  }
  void zero(Memory<void> memory, size_t bytes, void* /*stream*/) override {
    std::memset(memory, 0, bytes);
  }
  std::unique_ptr<Matmul> make_matmul(Runtime& runtime) override {
    return cpu::make_matmul(runtime);
  }

 private:
  FaultBlock fault_blocks_[kFaultBlocks]{};
};

std::unique_ptr<Backend> open(const ContextOptions& /*options*/) {
  return std::make_unique<CpuBackend>();
}

}  // namespace
}  // namespace cpu

extern const BackendKind kCpuBackend{cpu::open, cpu::has_matmul};

}  // namespace logitkit
