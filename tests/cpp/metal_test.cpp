// What is particular to Metal: the self-test, the way through the CPU, and the launcher's failures.
#include "support/metal.h"

#include <set>
#include <string>

#include "backends/metal/kernels/arguments.h"
#include "support/backend.h"

namespace logitkit::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// A device that no other test has used, behind a launcher that the test can watch and disturb.
class Metal : public ::testing::Test {
 protected:
  void SetUp() override {
    if (real() == nullptr) GTEST_SKIP() << "this build has no Metal launcher";
    static int next_index = 2;
    device = Device::metal(next_index++);
    current = this;
  }

  static const lk_metal_launcher* real() { return launcher_of(Device::metal()); }

  Context open() const {
    lk_metal_launcher launcher = *real();
    launcher.launch = [](void* host, const lk_metal_dispatch* dispatch) {
      current->launched.insert(dispatch->kernel);
      if (dispatch->kernel != current->broken_kernel) return real()->launch(host, dispatch);
      if (current->mends_itself) current->broken_kernel.clear();
      return current->failure;
    };
    launcher.download = [](void* host, void* to, lk_metal_memory from, size_t bytes) {
      current->downloaded += bytes;
      if (current->drops_offsets) from.offset = 0;
      return real()->download(host, to, from, bytes);
    };
    return Context({.device = device, .metal_launcher = &launcher});
  }

  // The memory is the first device's, since all share one launcher.
  Tensor tensor(const std::vector<double>& values, const Dims& shape, DType dtype = DType::kFloat32,
                const Placement& placement = {}) const {
    Tensor made(Device::metal(), dtype, shape, placement);
    if (!values.empty()) made.set(values);
    return made;
  }

  std::vector<int64_t> argmax_of_two_rows(Context& context) const {
    Tensor found = tensor({}, {2}, DType::kInt64);
    argmax(context, tensor({1, 3, 2, 5, kNaN, 4}, {2, 3}).input().on(device),
           found.output().on(device), 1);
    return found.integers();
  }

  std::string own_reason() const {
    const std::string all = info().metal_fallback;
    const size_t start = all.find("on metal:" + std::to_string(device.index) + ",");
    return start == std::string::npos ? ""
                                      : all.substr(start, all.find("\nThe kernels", start) - start);
  }

  static inline Metal* current = nullptr;
  Device device;
  std::set<std::string> launched;
  size_t downloaded = 0;
  std::string broken_kernel;  // It does nothing, and its launch returns `failure`.
  const char* failure = nullptr;
  bool mends_itself = false;
  bool drops_offsets = false;
};

#define LK_NAME(name, Arguments) std::string("lk_") + #name,
const std::set<std::string> kKernels{LK_METAL_KERNELS(LK_NAME)};

TEST_F(Metal, TheFirstContextTestsEveryKernelAndLaterOnesNone) {
  open();
  EXPECT_EQ(launched, kKernels);
  EXPECT_EQ(own_reason(), "");
  launched.clear();
  Context second = open();
  EXPECT_TRUE(launched.empty());
  EXPECT_THAT(argmax_of_two_rows(second), ElementsAre(1, 1));
  EXPECT_THAT(launched, ElementsAre("lk_search_rows"));
}

TEST_F(Metal, AKernelWithWrongResultsSendsEveryCallThroughTheCpu) {
  broken_kernel = "lk_search_rows";
  Context context = open();
  EXPECT_THAT(own_reason(), AllOf(HasSubstr("computes through the CPU"),
                                  HasSubstr("NaN and infinities"), HasSubstr("but the CPU gives")));
  launched.clear();
  EXPECT_THAT(argmax_of_two_rows(context), ElementsAre(1, 1));
  EXPECT_TRUE(launched.empty());
}

TEST_F(Metal, AMissedBadIdFailsTheSelfTest) {
  broken_kernel = "lk_find_bad_id";
  open();
  EXPECT_THAT(own_reason(), HasSubstr("in the case of a bad id"));
}

TEST_F(Metal, OneFailedLaunchDoesNotDecideTheSelfTest) {
  broken_kernel = "lk_look_up";
  failure = "out of memory";
  mends_itself = true;
  open();
  EXPECT_EQ(broken_kernel, "");
  EXPECT_EQ(own_reason(), "");
}

TEST_F(Metal, TheCompilersMessageIsKept) {
  device = kMetalWithoutKernels;
  const Context context({.device = device, .metal_launcher = launcher_of(device)});
  EXPECT_THAT(own_reason(),
              HasSubstr(std::string("could not compile the kernels: ") + kCompilerMessage));
}

TEST_F(Metal, ALauncherThatCopiesWronglyIsRefused) {
  drops_offsets = true;
  EXPECT_THAT(message_of<DeviceError>([&] { open(); }),
              HasSubstr("and so did computing through the CPU"));
  drops_offsets = false;
  Context context = open();
  EXPECT_EQ(own_reason(), "");
}

TEST_F(Metal, AFailedLaunchIsAnErrorAndTheNextCallWorks) {
  Context context = open();
  broken_kernel = "lk_search_rows";
  failure = "the GPU is gone";
  EXPECT_EQ(message_of<DeviceError>([&] { argmax_of_two_rows(context); }),
            "metal: could not launch lk_search_rows: the GPU is gone");
  broken_kernel = "";
  EXPECT_THAT(argmax_of_two_rows(context), ElementsAre(1, 1));
}

TEST_F(Metal, TheSamplerCopiesOnlyTheRowsThatItReads) {
  Context context = open();
  constexpr int64_t kFar = 100000;
  const Tensor last_steps = tensor({0, 9, 0, 0, 0, 9}, {2, 3}, DType::kFloat32, {{kFar, 1}});
  Tensor tokens = tensor({}, {2}, DType::kInt64);
  downloaded = 0;
  sample(context, last_steps.input().on(device), tokens.output().on(device), {.temperature = 0.0});
  EXPECT_THAT(tokens.integers(), ElementsAre(1, 2));
  EXPECT_LT(downloaded, 200);
}

TEST_F(Metal, ADeferredCallWaitsForNothing) {
  Context context = open();
  context.set_deferred_checks(true);
  Tensor loss = tensor({}, {});
  downloaded = 0;
  cross_entropy(context, tensor({0, 0, 0, 0}, {2, 2}).input().on(device),
                tensor({0, 2}, {2}, DType::kInt64).input().on(device), loss.output().on(device));
  EXPECT_EQ(downloaded, 0);
  EXPECT_THAT(message_of<IndexError>([&] { context.check(); }), HasSubstr("target[1] is 2"));
}

TEST_F(Metal, Float64IsRefusedByName) {
  Context context = open();
  Tensor out = tensor({}, {2}, DType::kFloat64);
  EXPECT_EQ(message_of<TypeError>([&] {
              softmax(context, tensor({1, 2}, {2}, DType::kFloat64).input().on(device),
                      out.output().on(device));
            }),
            "softmax: input is float64, which is not available on Metal. Convert it, or move the "
            "tensors to the CPU.");
}

TEST(MetalOptions, AContextNeedsAWholeLauncher) {
  const lk_metal_launcher empty{};
  for (const lk_metal_launcher* launcher :
       {&empty, static_cast<const lk_metal_launcher*>(nullptr)}) {
    EXPECT_THAT(message_of<ValueError>(
                    [&] { Context({.device = Device::metal(), .metal_launcher = launcher}); }),
                HasSubstr("needs a metal_launcher"));
  }
}

}  // namespace
}  // namespace logitkit::test
