#include "logitkit/softmax.h"

#include <algorithm>
#include <cmath>

#include "core/layout.h"
#include "core/text.h"
#include "support/backend.h"
#include "support/rows.h"

namespace logitkit::test {
namespace {

using ::testing::HasSubstr;

using Forward = void (*)(Context&, const ConstView&, const View&, int);

// A float64 result, and the size of the terms that its error is judged by.
struct Expected {
  explicit Expected(size_t size) : values(size), scales(size) {}

  void set(int64_t i, double value, double scale) {
    values[i] = value;
    scales[i] = scale;
  }

  ::testing::AssertionResult matches(const Tensor& actual) const {
    const DType dtype = actual.dtype();
    const bool is_double = dtype == DType::kFloat64;
    std::vector<double> tolerances(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      tolerances[i] = std::isfinite(values[i])
                          ? (is_double ? 1e-12 : 1e-5) * scales[i] + ulp(values[i], dtype) + 1e-36
                          : 0;
    }
    return all_within(actual.values(), values, tolerances);
  }

  std::vector<double> values;
  std::vector<double> scales;
};

struct Reference {
  Reference(const std::vector<double>& x, const std::vector<double>& g,
            const std::vector<double>& row_g, const AxisRows& rows)
      : probs(x.size()),
        logs(x.size()),
        sums(rows.count),
        probs_grad(x.size()),
        logs_grad(x.size()),
        sums_grad(x.size()) {
    for (int64_t row = 0; row < rows.count; ++row) {
      const std::vector<double> own = rows.row(x, row);
      const std::vector<double> own_g = rows.row(g, row);
      const int64_t top = std::max_element(own.begin(), own.end()) - own.begin();
      double rest = 0;
      for (int64_t i = 0; i < rows.size; ++i) rest += i == top ? 0 : std::exp(own[i] - own[top]);
      const double log_sum = std::isinf(own[top]) ? kNaN : std::log1p(rest);
      const auto log_p = [&](int64_t i) { return (own[i] - own[top]) - log_sum; };
      double dot[2] = {};
      double size[2] = {};
      for (int64_t i = 0; i < rows.size; ++i) {
        const double terms[2] = {std::exp(log_p(i)) * own_g[i], own_g[i]};
        for (int j = 0; j < 2; ++j) dot[j] += terms[j], size[j] += std::abs(terms[j]);
      }
      sums.set(row, std::isinf(own[top]) ? own[top] : own[top] + log_sum,
               std::abs(own[top]) + log_sum);
      for (int64_t i = 0; i < rows.size; ++i) {
        const int64_t at = rows.at(row, i);
        const double p = std::exp(log_p(i));
        probs.set(at, p, p);
        logs.set(at, log_p(i), -log_p(i));
        probs_grad.set(at, p * (g[at] - dot[0]), p * (std::abs(g[at]) + size[0]));
        logs_grad.set(at, g[at] - p * dot[1], std::abs(g[at]) + p * size[1]);
        sums_grad.set(at, p * row_g[row], p * std::abs(row_g[row]));
      }
    }
  }

  Expected probs, logs, sums, probs_grad, logs_grad, sums_grad;
};

class Softmax : public BackendTest {
 protected:
  std::vector<double> run(Forward forward, const std::vector<double>& row) {
    Tensor out = empty(forward == logsumexp ? Dims{} : Dims{std::ssize(row)});
    forward(context(), floats(row, {std::ssize(row)}), out, -1);
    return out.values();
  }

  void expect_float64(Random& random, const Dims& shape, int axis, DType dtype, bool dense) {
    const Dims reduced = without_axis(shape, axis);
    const auto placed = [&](const Dims& dims) {
      return dense ? Placement{} : random.placement(dims);
    };
    const Tensor x =
        floats(random_logits(random, element_count(shape)), shape, dtype, placed(shape));
    const Tensor g = floats(random.normals(x.size(), 1), shape, dtype, placed(shape));
    const Tensor row_g =
        floats(random.normals(element_count(reduced), 1), reduced, dtype, placed(reduced));
    const Reference expected(x.values(), g.values(), row_g.values(), AxisRows(shape, axis));
    Tensor out = empty(shape, dtype, placed(shape));
    Tensor sums = empty(reduced, dtype, placed(reduced));
    softmax(context(), x, out, axis);
    ASSERT_TRUE(expected.probs.matches(out));
    log_softmax(context(), x, out, axis);
    ASSERT_TRUE(expected.logs.matches(out));
    logsumexp(context(), x, sums, axis);
    ASSERT_TRUE(expected.sums.matches(sums));
    softmax_backward(context(), x, g, out, axis);
    ASSERT_TRUE(expected.probs_grad.matches(out));
    log_softmax_backward(context(), x, g, out, axis);
    ASSERT_TRUE(expected.logs_grad.matches(out));
    logsumexp_backward(context(), x, row_g, out, axis);
    ASSERT_TRUE(expected.sums_grad.matches(out));
  }
};
LK_ON_EVERY_BACKEND(Softmax, softmax);

TEST_P(Softmax, AMaskedClassHasProbabilityZero) {
  EXPECT_TRUE(all_close(run(softmax, {0, -kInf, 0}), {.5, 0, .5}));
  EXPECT_TRUE(all_close(run(log_softmax, {0, -kInf, 0}), {-0.693147, -kInf, -0.693147}));
  EXPECT_TRUE(all_close(run(logsumexp, {1e8, -kInf}), {1e8}));
}

TEST_P(Softmax, RowsWithoutProbabilitiesFollowPyTorch) {
  for (const size_t size : {3, 100, 40000}) {
    const std::vector<double> nans(size, kNaN);
    std::vector<double> row(size, -kInf);
    for (const double last : {-kInf, kInf, kNaN}) {
      row.back() = last;
      EXPECT_TRUE(all_close(run(softmax, row), nans));
      EXPECT_TRUE(all_close(run(log_softmax, row), nans));
      EXPECT_TRUE(all_close(run(logsumexp, row), {last}));
    }
    row[0] = kInf;
    EXPECT_TRUE(all_close(run(logsumexp, row), {kNaN}));
  }
  EXPECT_TRUE(all_close(run(logsumexp, {}), {-kInf}));
  EXPECT_TRUE(run(softmax, {}).empty());
}

TEST_P(Softmax, AConfidentRowKeepsItsTinyLogProbability) {
  EXPECT_TRUE(all_close(run(log_softmax, {20, 0}), {-2.0611536e-9, -20}));
}

TEST_P(Softmax, LogitsThatTieForTheMaximumGetTheSameProbability) {
  std::vector<double> row = Random(6).normals(70001, 1);
  const int64_t ties[] = {5, 3000, 20000, 40000, 70000};
  for (const int64_t i : ties) row[i] = 7.3;
  const std::vector<double> probabilities = run(softmax, row);
  for (const int64_t i : ties) EXPECT_EQ(probabilities[i], probabilities[ties[0]]) << i;
}

TEST_P(Softmax, AHugeUpstreamGradientDoesNotOverflowWhereTheLogitsRise) {
  constexpr int64_t kSize = 8192;
  std::vector<double> row(kSize, 0);
  std::fill_n(row.begin(), 1024, -34);
  std::vector<double> upstream(kSize, 1e25);
  std::fill(upstream.end() - 3584, upstream.end(), 3e25);  // Half of the classes that are likely.
  Tensor grad = empty({kSize});
  softmax_backward(context(), floats(row, {kSize}), floats(upstream, {kSize}), grad);
  EXPECT_TRUE(all_close({grad.values()[2000], grad.values()[8000]}, {-1e25 / 7168, 1e25 / 7168}));
}

TEST_P(Softmax, WrongOutputsAreNamed) {
  Tensor x = floats({1, 2}, {1, 2});
  Tensor half = empty({1, 2}, DType::kFloat16);
  EXPECT_THAT(message_of<TypeError>([&] { softmax(context(), x, half); }),
              HasSubstr("out is float16"));
  EXPECT_THAT(message_of<ValueError>([&] { softmax(context(), x, x); }),
              HasSubstr("overlaps input"));
}

TEST_P(Softmax, RandomLayoutsAndTheirGradientsMatchFloat64) {
  Random random(3);
  for (int trial = 0; trial < 80 && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    int axis = 0;
    const Dims shape = random_shape(random, axis);
    expect_float64(random, shape, axis, random.pick_from(float_types()), trial % 3 == 0);
  }
}

TEST_P(Softmax, ShortRunsFewStridedRowsAndVeryLongOnesMatchFloat64) {
  Random random(5);
  context().set_num_threads(3);
  for (const Dims& shape : {Dims{150, 5, 2}, {7, 40, 49}, {3, 1100, 2}, {1, 700, 40}}) {
    SCOPED_TRACE(text(shape));
    for (const DType dtype : float_types()) expect_float64(random, shape, 1, dtype, true);
  }
  // Too long for its exponentials to be kept.
  if (!on_gpu()) expect_float64(random, {(1 << 19) + 9}, 0, DType::kFloat32, true);
}

TEST_P(Softmax, BitsDependNeitherOnThreadsNorOnTheBatch) {
  constexpr int64_t kSize = 50021;
  const std::vector<double> row = Random(4).normals(kSize, 3);
  std::vector<double> batch;
  for (int i = 0; i < 5; ++i) batch.insert(batch.end(), row.begin(), row.end());
  const std::vector<double> alone = run(softmax, row);
  for (const int threads : {1, 3}) {
    context().set_num_threads(threads);
    Tensor out = empty({5, kSize});
    softmax(context(), floats(batch, {5, kSize}), out);
    EXPECT_EQ(AxisRows(out.shape(), 1).row(out.values(), 3), alone);
  }
}

}  // namespace
}  // namespace logitkit::test
