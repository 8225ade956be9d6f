// The CUDA row reduction: which kernels serve a call, and an operator with two softmaxes.
#include <cmath>
#include <utility>

#include "backends/cuda/rows/reduce.cuh"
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
    expect_one_read("entropy", [&](Context& context, Tensor&, Tensor& out) {
      token_logprobs_backward(context, x, ids, {.entropy = 1.0}, out);
    });
  }
}

// Writes sum(q * (t - s)) - logsumexp(t) + logsumexp(s) and its gradient p - q, where p and q are
// the softmaxes of a student's logits s and a teacher's t.
struct KlRow : cuda::RowOperator<float, 2> {
  struct Args {
    const float* inputs[2];
    float* loss;
    float* grad;
    int64_t size;
  };
  using Stats = cuda::OnlineStats<float, 2, 1>;
  using Factors = Stats;

  const Args& args;
  int64_t row;

  KlRow(const Args& arguments, int64_t index) : args(arguments), row(index) {}

  cuda::Row<const float> input(int i) const {
    return {args.inputs[i] + row * args.size, 1, args.size};
  }
  cuda::Row<float> output() const { return {args.grad + row * args.size, 1, args.size}; }
  static float slope_log2(int /*i*/) { return cuda::kLog2E<float>; }

  void accumulate(Stats& stats, const Values& x, cuda::PackPlace /*place*/) const {
    Values exps;
    for (int i = 0; i < 2; ++i) cuda::add_logits(*this, stats, i, x[i], exps[i]);
    for (int j = 0; j < cuda::kPack<float>; ++j) {
      stats.sums[0] += weighted(exps[1][j], x[1][j] - x[0][j]);
    }
  }

  static void rescale(Stats& stats, int i, float /*max*/, float decay) {
    if (i == 1) stats.sums[0] *= decay;
  }

  Factors finish(Stats stats, const cuda::LaneGroup& /*lanes*/, bool leads) const {
    const auto logsumexp = [&](int i) { return stats.max[i] + std::log(stats.sum_exp(i)); };
    if (leads) args.loss[row] = stats.sums[0] / stats.sum_exp(1) - logsumexp(1) + logsumexp(0);
    return stats;
  }

  static void elements(Factors stats, Values& x, cuda::PackPlace /*place*/) {
    for (int j = 0; j < cuda::kPack<float>; ++j) {
      const auto p = [&](int i) { return std::exp(x[i][j] - stats.max[i]) / stats.sum_exp(i); };
      x[0][j] = p(0) - p(1);
    }
  }
};

std::vector<double> probabilities(const Tensor& logits) {
  std::vector<double> values = logits.values();
  double sum = 0;
  for (double& value : values) sum += value = std::exp(value);
  for (double& value : values) value /= sum;
  return values;
}

TEST(RowReduction, AnOperatorMayHaveASoftmaxOfEachOfTwoInputs) {
  for (const int64_t size : {37, 5003}) {
    const Tensor student = normals(DType::kFloat32, {size}, 1, 1);
    const Tensor teacher = normals(DType::kFloat32, {size}, 2, 2);
    const std::vector<double> p = probabilities(student);
    const std::vector<double> q = probabilities(teacher);
    double divergence = 0;
    for (int64_t c = 0; c < size; ++c) divergence += q[c] * std::log(q[c] / p[c]);
    for (const standin::Gpu& gpu : {standin::Gpu{}, kSmallGpu}) {
      Tensor loss(Device::cuda(), DType::kFloat32, {});
      Tensor grad(Device::cuda(), DType::kFloat32, {size});
      const auto floats = [](const auto& view) { return static_cast<float*>(memory_of(view)); };
      const KlRow::Args args{
          {static_cast<float*>(student.data()), static_cast<float*>(teacher.data())},
          floats(loss.output()),
          floats(grad.output()),
          size};
      const std::vector<double> gradient =
          on(gpu, [&](Context& context) {
            const auto spans = cuda::Spans::of<float>(1, size, true);
            cuda::RowReduction<KlRow>(runtime_of(context), {args, spans, true, true}, true).run();
            return grad.values();
          }).first;
      EXPECT_NEAR(loss.item(), divergence, 1e-5 * divergence);
      for (int64_t c = 0; c < size; ++c)
        ASSERT_NEAR(gradient[c], p[c] - q[c], 1e-5 * (p[c] + q[c]));
    }
  }
}

}  // namespace
}  // namespace logitkit::test
