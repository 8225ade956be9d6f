// What the operators promise a back end that has only some kernels, dtypes or layouts, and what the
// workspace and the fault sites promise every back end.
#include <cstring>

#include "problems/argmax.h"
#include "support/backend.h"

namespace logitkit::test {
namespace {

using ::testing::HasSubstr;

// It has one kernel, which only notes the problem that it was given.
class PartialBackend final : public logitkit::Backend {
 public:
  explicit PartialBackend(const Capabilities& of_device) : logitkit::Backend(of_device) {
    argmax = [](Runtime& runtime, const ArgmaxProblem& problem) {
      static_cast<PartialBackend&>(*runtime.backend).received = problem;
    };
  }

  Allocator allocator() const override { return {}; }
  logitkit::Memory<FaultBlock> fault_blocks() override { return {blocks_, 0}; }
  void download(void* to, logitkit::Memory<const void> from, size_t bytes, void*) override {
    std::memcpy(to, from, bytes);
  }
  void upload(logitkit::Memory<void> to, const void* from, size_t bytes, void*) override {
    std::memcpy(to, from, bytes);
  }
  void zero(logitkit::Memory<void> memory, size_t bytes, void*) override {
    std::memset(memory, 0, bytes);
  }

  ArgmaxProblem received{};

 private:
  FaultBlock blocks_[kFaultBlocks]{};
};

class Seam : public ::testing::Test {
 protected:
  const PartialBackend& use(const Capabilities& capabilities) {
    runtime_of(context).backend = std::make_unique<PartialBackend>(capabilities);
    return static_cast<PartialBackend&>(*runtime_of(context).backend);
  }

  Context context;
  float logits[6] = {};
  float values[2] = {};
  int64_t indices[2] = {};
};

TEST_F(Seam, AMissingKernelNamesItselfAndTheDevice) {
  const PartialBackend& backend = use({.name = "a toy"});
  const auto error = error_of<DeviceError>([&] {
    topk(context, view(logits, {2, 3}), 1, view(values, {2, 1}), view(indices, {2, 1}));
  });
  EXPECT_THAT(error.what(), HasSubstr("topk is not available on a toy."));
  EXPECT_EQ(error.facts().op, "topk");
  argmax(context, view(logits, {2, 3}), view(indices, {2}), 1);
  EXPECT_EQ(backend.received.rows.count, 2);
}

TEST_F(Seam, AMissingDTypeIsRefusedBeforeTheKernel) {
  const PartialBackend& backend =
      use({.name = "a toy", .missing_dtypes = dtype_bit(DType::kFloat64)});
  const double wide[6] = {};
  EXPECT_THAT(message_of<TypeError>([&] {
                argmax(context, view(wide, {2, 3}), view(indices, {2}), 1);
              }),
              HasSubstr("input is float64, which is not available on a toy."));
  EXPECT_EQ(backend.received.input, nullptr);
}

TEST_F(Seam, StridesAreRefusedIfTheKernelsTakeNone) {
  use({.name = "a toy", .takes_strides = false});
  const ConstView transposed{logits, DType::kFloat32, {2, 3}, {1, 2}};
  EXPECT_THAT(message_of<ValueError>([&] { argmax(context, transposed, view(indices, {2}), 1); }),
              HasSubstr("input has strides (1, 2), but on a toy it must be dense"));
}

TEST_F(Seam, AHandleReachesTheKernelBesideItsOffset) {
  const PartialBackend& backend = use({.name = "a toy", .buffers_are_addresses = false});
  // As addresses these would be misaligned and would overlap.
  alignas(8) char handles[3];
  const ConstView input{&handles[1], DType::kFloat32, {2, 3}, {3, 1}, {}, 16};
  argmax(context, input, View{&handles[2], DType::kInt64, {2}, {1}, {}, 16}, 1);
  EXPECT_EQ(backend.received.input.buffer, &handles[1]);
  EXPECT_EQ(backend.received.input.offset, 16);

  const auto into_the_input_buffer = [&](int64_t offset) {
    argmax(context, input, View{&handles[1], DType::kInt64, {2}, {1}, {}, offset}, 1);
  };
  EXPECT_THAT(message_of<ValueError>([&] { into_the_input_buffer(32); }),
              HasSubstr("indices overlaps input"));
  into_the_input_buffer(40);
  EXPECT_EQ(backend.received.indices.offset, 40);
}

// A suite skips a back end that lacks its kernel, so a lost kernel would otherwise go unnoticed.
TEST(ReleasedKernels, TheCpuAndCudaHaveThemAll) {
  for (const DeviceType type : {DeviceType::kCpu, DeviceType::kCuda}) {
    if (type == DeviceType::kCuda && info().cuda_devices.empty()) continue;
    const auto b = open_backend({.device = {type, 0}});
    const auto expect_all = [&](const auto&... kernel) {
      for (const char* missing : {kernel.function == nullptr ? kernel.name : nullptr...}) {
        EXPECT_EQ(missing, nullptr) << b->capabilities.name;
      }
    };
    expect_all(b->argmax, b->check_indices, b->compare, b->cross_entropy, b->merge_slices,
               b->token_logprobs, b->softmax, b->choose_tokens, b->copy_rows, b->sum_tokens,
               b->lookup, b->lookup_backward, b->count_mask, b->move_masked, b->sample,
               b->write_logprobs, b->topk, b->topk_backward);
  }
}

TEST(FaultSiteNumbers, LikeCallsShareOneAndOthersDoNot) {
  FaultSites sites;
  const FaultSite site{.op = "gather", .shape = {3}, .bound = 5};
  FaultSite longer = site;
  longer.shape = {4};
  EXPECT_EQ(sites.number_of(site), 0);
  EXPECT_EQ(sites.number_of(longer), 1);
  EXPECT_EQ(sites.number_of(site), 0);
  EXPECT_EQ(sites[1].shape, Dims{4});
}

TEST(ReleasedWorkspace, TheNextCallOfTheOperatorAsksOnce) {
  int requests = 0;
  Workspace workspace({[&](size_t bytes) {
                         ++requests;
                         return operator new(bytes);
                       },
                       [](void* memory) { operator delete(memory); }},
                      true);
  const auto requests_of_a_call = [&] {
    requests = 0;
    workspace.begin_call("topk");
    {
      const Workspace::Scope scope(workspace);
      for (int i = 0; i < 3; ++i) workspace.reserve<char>(1 << 20);
    }
    workspace.release();
    return requests;
  };
  EXPECT_EQ(requests_of_a_call(), 3);
  EXPECT_EQ(requests_of_a_call(), 1);
  EXPECT_EQ(workspace.bytes_held(), 0);
}

}  // namespace
}  // namespace logitkit::test
