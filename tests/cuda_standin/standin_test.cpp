// Checks that the stand-in catches typical mistakes in kernels, and runs it as different GPUs.
#include "backends/cuda/cluster.cuh"
#include "support/backend.h"
#include "support/random.h"

namespace logitkit::test {
namespace {

constexpr int kThreads = 64;

struct Args {
  const int32_t* in;
  int32_t* out;
  bool sound;
};

__global__ void reverse(const __grid_constant__ Args args) {
  __shared__ int32_t staged[kThreads];
  staged[threadIdx.x] = args.in[threadIdx.x];
  if (args.sound) __syncthreads();
  args.out[threadIdx.x] = staged[kThreads - 1 - threadIdx.x];
}

__global__ void read_next(const __grid_constant__ Args args) {
  args.out[threadIdx.x] = args.in[threadIdx.x + 1];
}

__global__ void shuffle_with_a_lane_missing(const __grid_constant__ Args args) {
  if (threadIdx.x != 3) args.out[threadIdx.x] = __shfl_xor_sync(~0U, 1, 1);
}

__global__ void swap_blocks(const __grid_constant__ Args args) {
  int32_t* const own = cuda::dynamic_shared<int32_t>() + threadIdx.x;
  *own = args.in[cuda::Cluster::thread()];
  cuda::Cluster::sync();
  args.out[cuda::Cluster::thread()] = *cuda::Cluster::in_block(own, 1 - cuda::Cluster::rank());
  if (args.sound) cuda::Cluster::sync();
}

std::vector<int64_t> run(void (*kernel)(Args), int64_t first, bool sound, int blocks = 1) {
  Context context({.device = Device::cuda()});
  std::vector<int64_t> values(kThreads);
  for (int64_t& value : values) value = first++;
  Tensor in(Device::cuda(), DType::kInt32, {kThreads});
  Tensor out(Device::cuda(), DType::kInt32, {kThreads});
  in.set_integers(values);
  cuda::launch(
      runtime_of(context), kernel, {1, blocks, kThreads / blocks, kThreads * sizeof(int32_t)},
      {memory_of(in.input()).as<const int32_t>(), memory_of(out.output()).as<int32_t>(), sound});
  return out.integers();
}

TEST(StandIn, ARemovedBarrierGivesWrongValuesInEitherDirection) {
  const auto reversed = [](const std::vector<int64_t>& out, int64_t first) {
    return out.front() == first + kThreads - 1 && out.back() == first;
  };
  EXPECT_TRUE(reversed(run(reverse, 0, true), 0));
  for (int64_t first = 100; first <= 400; first += 100) {
    EXPECT_FALSE(reversed(run(reverse, first, false), first));
  }
}

TEST(StandIn, AReadPastARowFindsAGuard) {
#ifdef __SANITIZE_ADDRESS__
  EXPECT_DEATH(run(read_next, 0, true), "AddressSanitizer");
#else
  EXPECT_EQ(run(read_next, 0, true).back(), -1);
#endif
}

TEST(StandIn, AShuffleThatALaneSkipsIsAnError) {
  EXPECT_THAT(message_of<DeviceError>([] { run(shuffle_with_a_lane_missing, 0, true); }),
              ::testing::HasSubstr("waits for a lane that never comes"));
}

TEST(StandIn, ABlockThatEndsWhileAnotherReadsItsSharedMemoryIsAnError) {
  EXPECT_EQ(run(swap_blocks, 0, true, 2).front(), kThreads / 2);
  EXPECT_THAT(message_of<DeviceError>([] { run(swap_blocks, 0, false, 2); }),
              ::testing::HasSubstr("has not started, or has ended"));
}

TEST(StandIn, AGpuWithoutClustersGivesTheSameBits) {
  const auto results_on = [](const standin::Gpu& gpu, int64_t classes) {
    const standin::Gpu before = std::exchange(standin::gpu, gpu);
    Context context({.device = Device::cuda()});
    Tensor logits(Device::cuda(), DType::kBFloat16, {2, classes});
    Tensor grad(Device::cuda(), DType::kBFloat16, {2, classes});
    Tensor loss(Device::cuda(), DType::kFloat32, {});
    Tensor tokens(Device::cuda(), DType::kInt64, {2});
    Tensor largest(Device::cuda(), DType::kBFloat16, {2, 50});
    Tensor indices(Device::cuda(), DType::kInt64, {2, 50});
    logits.set(Random(1).normals(2 * classes, 3));
    sample(context, logits, tokens, {.seed = 1, .step = 0, .top_p = .9});
    cross_entropy_with_grad(context, logits, tokens.input(), loss, grad);
    topk(context, logits, 50, largest, indices);
    standin::gpu = before;
    return std::tuple(tokens.integers(), loss.bytes(), grad.bytes(), indices.integers());
  };
  // One block of a T4 holds the first row, and the second is read twice.
  const standin::Gpu t4{.multiprocessors = 40, .shared_bytes = 64 << 10, .has_clusters = false};
  for (const int64_t classes : {25001, 70001}) {
    EXPECT_TRUE(results_on(t4, classes) == results_on({}, classes)) << classes;
  }
}

// The stand-in's build has machine code for sm_90 alone.
TEST(StandIn, AGpuThatTheBuildHasNoCodeForIsRefusedAndNotListed) {
  const auto refusal_on = [](int capability) {
    const int before = std::exchange(standin::gpu.capability, capability);
    EXPECT_THAT(info().cuda_devices, ::testing::IsEmpty());
    std::string message = message_of<DeviceError>([] { Context({.device = Device::cuda()}); });
    standin::gpu.capability = before;
    return message;
  };
  EXPECT_EQ(refusal_on(75),
            "Context: device is cuda:0 (host stand-in, sm_75), but this logitkit was built for the "
            "CUDA architectures 90-real, none of which runs on it. Build it with "
            "-DCMAKE_CUDA_ARCHITECTURES=75.");
  EXPECT_THAT(refusal_on(61), ::testing::HasSubstr("logitkit needs sm_75 or later."));
  EXPECT_THAT(info().cuda_devices, ::testing::ElementsAre("host stand-in"));
}

}  // namespace
}  // namespace logitkit::test
