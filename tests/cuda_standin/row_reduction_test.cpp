// The CUDA row reduction: which kernels serve a call.
#include <utility>

#include <cuda_runtime.h>

#include "support/backend.h"
#include "support/random.h"

namespace logitkit::test {
namespace {

// A block of this GPU holds too few spans for the long rows below, so it reads them twice.
constexpr standin::Gpu kSmallGpu{.shared_bytes = 16 << 10, .has_clusters = false};

template <class Body>
auto on(const standin::Gpu& gpu, const Body& body) {
  const standin::Gpu before = std::exchange(standin::gpu, gpu);
  Context context({.device = Device::cuda()});
  auto result = body(context);
  standin::gpu = before;
  return std::pair(std::move(result), context.workspace_bytes());
}

Tensor normals(DType dtype, const Dims& shape, int seed, int64_t offset = 0) {
  Tensor tensor(Device::cuda(), dtype, shape, {.offset = offset});
  tensor.set(Random(seed).normals(tensor.size(), 3));
  return tensor;
}

// Only the kernels that read a row twice keep the statistics of its spans in the workspace.
TEST(RowReduction, ALongRowIsReadOnceAndGivesTheBitsOfTwoReads) {
  constexpr int64_t kClasses = 9001;
  for (const DType dtype : {DType::kBFloat16, DType::kFloat64}) {
    const Tensor x = normals(dtype, {2, kClasses}, 1, 1);
    const Tensor other = normals(dtype, {2, kClasses}, 2, 3);
    const Tensor weight = normals(dtype, {kClasses}, 3);
    Tensor ids(Device::cuda(), DType::kInt64, {2});
    ids.set_integers({0, kClasses - 1});
    const auto expect_one_read = [&](const char* name, const auto& call) {
      const auto results = [&](Context& context) {
        Tensor loss(Device::cuda(), dtype, {2});
        Tensor out(Device::cuda(), dtype, {2, kClasses}, {.offset = 2});
        call(context, loss, out);
        return std::pair(loss.bytes(), out.bytes());
      };
      const auto [once, unused_workspace] = on({}, results);
      const auto [twice, workspace] = on(kSmallGpu, results);
      EXPECT_EQ(unused_workspace, 0) << name;
      EXPECT_GT(workspace, 0) << name;
      EXPECT_TRUE(once == twice) << name;
    };
    const auto loss_of = [&](const Tensor& target, CrossEntropyOptions options) {
      options.reduction = Reduction::kNone;
      return [&, options](Context& context, Tensor& loss, Tensor& grad) {
        cross_entropy_with_grad(context, x, target, loss, grad, options);
      };
    };
    expect_one_read("plain", loss_of(ids, {}));
    expect_one_read("softcap", loss_of(ids, {.label_smoothing = .1, .softcap = 30}));
    expect_one_read("weights", loss_of(ids, {.weight = weight, .label_smoothing = .1}));
    expect_one_read("soft target", loss_of(other, {}));
    expect_one_read("softmax",
                    [&](Context& context, Tensor&, Tensor& out) { softmax(context, x, out); });
    expect_one_read("softmax_backward", [&](Context& context, Tensor&, Tensor& out) {
      softmax_backward(context, x, other, out);
    });
    for (const double beta : {0.0, 1.0}) {
      expect_one_read("divergence", [&](Context& context, Tensor& loss, Tensor& out) {
        divergence_with_grad(context, x, other, loss, out,
                             {.beta = beta, .reduction = Reduction::kNone});
      });
    }
    expect_one_read("entropy", [&](Context& context, Tensor&, Tensor& out) {
      token_logprobs_backward(context, x, ids, {.entropy = 1.0}, out);
    });
  }
}

}  // namespace
}  // namespace logitkit::test
