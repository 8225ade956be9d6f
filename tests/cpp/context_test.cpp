// Threads, workspace and devices.
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <thread>

#include "backends/cuda/architectures.h"
#include "support/backend.h"
#include "support/random.h"

namespace logitkit::test {
namespace {

using ::testing::HasSubstr;

// A call that is large enough to be shared among threads.
float threaded_loss(Context& context) {
  static const std::vector<double> logits = Random(1).normals(256000, 3);
  static const std::vector<int64_t> labels = Random(2).integers(256, 1000);
  float loss = 0;
  cross_entropy(context, view(logits, {256, 1000}), view(labels, {256}), view(loss));
  return loss;
}

TEST(ContextTest, AForkedChildCanCallTheLibrary) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "TSan cannot start threads in the child of a process that has some";
#endif
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "GCC's ASan can leave its allocator locked in a child, if a thread was starting";
#endif
#ifdef LOGITKIT_EMULATED
  GTEST_SKIP() << "qemu cannot start threads in the child of a process that has some";
#endif
  std::optional<Context> context(ContextOptions{.num_threads = 3});
  const float expected = threaded_loss(*context);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    const bool same = threaded_loss(*context) == expected;
    context.reset();
    _exit(same ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(threaded_loss(*context), expected);
}

TEST(ContextTest, ACallersThreadsAreUsedInPlaceOfThePool) {
  int offered = 0;
  const auto parallel_for = [&](int count, const std::function<void(int)>& task) {
    offered = count;
    std::vector<std::thread> threads(count);
    for (int i = 0; i < count; ++i) threads[i] = std::thread(task, i);
    for (std::thread& thread : threads) thread.join();
  };
  Context hosted({.num_threads = 3, .parallel_for = parallel_for});
  Context serial({.num_threads = 1});
  EXPECT_EQ(threaded_loss(hosted), threaded_loss(serial));
  EXPECT_EQ(offered, 3);
}

TEST(ContextTest, ASecondCallAtTheSameTimeIsRefused) {
  std::optional<Context> context;
  std::string message;
  const auto parallel_for = [&](int /*count*/, const std::function<void(int)>& task) {
    message = message_of<ValueError>([&] { threaded_loss(*context); });
    task(0);
    task(1);
  };
  context.emplace(ContextOptions{.num_threads = 2, .parallel_for = parallel_for});
  threaded_loss(*context);
  EXPECT_THAT(message, HasSubstr("context is serving another call"));
}

TEST(ContextTest, BadOptionsAndDevicesAreNamed) {
  EXPECT_THAT(message_of<ValueError>([] { Context({.num_threads = -1}); }),
              HasSubstr("num_threads is -1"));
  EXPECT_THAT(message_of<ValueError>([] { Context({.simd_target = "mmx"}); }),
              HasSubstr("simd_target is \"mmx\""));
  EXPECT_THAT(message_of<DeviceError>([] { Context({.device = Device::cuda(99)}); }),
              HasSubstr("device is cuda:99, but "));
  Context moved;
  const Context owner = std::move(moved);
  // NOLINTNEXTLINE(bugprone-use-after-move): that is the test.
  EXPECT_THROW(threaded_loss(moved), ValueError);
}

TEST(ContextTest, AViewOfAContainerMustFitIt) {
  const std::vector<float> five(5);
  EXPECT_THAT(message_of<ValueError>([&] { view(five, {2, 3}); }), HasSubstr("5 elements"));
  EXPECT_THROW(Dims({1, 1, 1, 1, 1, 1, 1, 1, 1}), ValueError);
}

TEST(Architectures, MachineCodeServesItsGenerationAndPtxEveryLaterGpu) {
  const auto served = [](const char* architectures) {
    std::vector<int> gpus{70, 75, 80, 86, 90, 100, 103, 110, 120};
    std::erase_if(gpus, [&](int gpu) { return !cuda::runs_on(architectures, gpu); });
    return gpus;
  };
  using ::testing::ElementsAre;
  EXPECT_THAT(served("75-real 80-real 90 100-real 120-real"),
              ElementsAre(75, 80, 86, 90, 100, 103, 110, 120));
  EXPECT_THAT(served("80-real 120-real"), ElementsAre(80, 86, 120));
  EXPECT_THAT(served("86-real 110-virtual"), ElementsAre(86, 110, 120));
  EXPECT_THAT(served("100a"), ElementsAre(100));
  EXPECT_THAT(served("90a-real 100f"), ElementsAre(90, 100, 103));
  EXPECT_EQ(served("OFF").size(), 9U);
}

using WorkspaceTest = BackendTest;
LK_ON_EVERY_BACKEND(WorkspaceTest, cross_entropy);

TEST_P(WorkspaceTest, AWarmedUpCallAllocatesNothingAndAFailedAllocationIsSurvived) {
  if (device() == kMetalWithoutKernels) GTEST_SKIP() << "the CPU computes in memory of its own";
  const Allocator real = GetParam().allocator();
  int allocations = 0;
  bool exhausted = true;
  ContextOptions options = GetParam().options();
  options.allocator = {[&](size_t bytes) {
                         ++allocations;
                         return exhausted ? nullptr : real.allocate(bytes);
                       },
                       real.deallocate};
  Context counted(options);
  const Tensor logits = floats(std::vector<double>(90000), {2, 45000});
  const Tensor target = ids({0, 1}, {2});
  Tensor loss = empty({});
  Tensor grad = empty({2, 45000});
  const auto call = [&] { cross_entropy_with_grad(counted, logits, target, loss, grad); };
  EXPECT_THROW(call(), std::bad_alloc);
  exhausted = false;
  call();
  EXPECT_TRUE(all_close(loss.values(), {std::log(45000)}));
  EXPECT_GT(counted.workspace_bytes(), 0);
  allocations = 0;
  call();
  EXPECT_EQ(allocations, 0);
}

}  // namespace
}  // namespace logitkit::test
