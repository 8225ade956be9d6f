// Rows built to defeat a careless sum or difference, seen through the operators that scan rows.
#include <cmath>
#include <numeric>

#include "support/backend.h"

namespace logitkit::test {
namespace {

class RowStatistics : public BackendTest {
 protected:
  // Scores class 0 of the row, stored densely and as two columns.
  void expect_loss(const std::vector<double>& row, double accuracy) {
    const auto width = std::ssize(row);
    const Tensor dense = floats(row, {width});
    const std::vector<double> stored = dense.values();
    double others = 0;
    for (int64_t c = 1; c < width; ++c) others += std::exp(stored[c] - stored[0]);

    Tensor loss = empty({});
    cross_entropy(context(), dense, ids({0}, {}), loss);
    EXPECT_TRUE(all_close(loss.values(), {std::log1p(others)}, accuracy)) << "width " << width;

    std::vector<double> twice = row;
    twice.insert(twice.end(), row.begin(), row.end());
    cross_entropy(context(), floats(twice, {2, width}, DType::kFloat32, {{1, 2}}), ids({0, 0}, {2}),
                  loss);
    EXPECT_TRUE(all_close(loss.values(), {std::log1p(others)}, accuracy)) << "strided " << width;
  }
};
LK_ON_EVERY_BACKEND(RowStatistics, cross_entropy);

TEST_P(RowStatistics, TermsBelowTheSumsLastPlaceAddUp) {
  for (const int64_t width : {150, 1024, 131072}) {
    std::vector<double> row(width, -20.8);
    row[0] = 0;
    row[1] = -4.15;  // Just above 2^-6, beside which each of the rest is under half a last place.
    expect_loss(row, 3e-6);
  }
}

TEST_P(RowStatistics, AMaximumThatKeepsRisingLosesNothing) {
  std::vector<double> row(200000);
  for (size_t c = 0; c < row.size(); ++c) row[c] = 1e-5 * static_cast<double>(c);
  row[0] = 20;
  expect_loss(row, 3e-6);
}

// The CPU scans a long row against the maximum of its first thousand classes.
TEST_P(RowStatistics, APeakMayStandAnywhereAndAtAnyHeightAboveTheFirstClasses) {
  constexpr int64_t kWidth = 9001;
  for (const double start : {0.0, -30.0, -1e4, -kInf}) {
    for (const double height : {2.0, 20.0, 45.0, 100.0}) {
      for (const int64_t peak : {5, 4000, 9000}) {
        SCOPED_TRACE(::testing::Message() << start << ", " << height << " at " << peak);
        std::vector<double> row(kWidth);
        for (int64_t c = 0; c < kWidth; ++c) row[c] = std::sin(c) + (c < 1100 ? start : 0);
        row[peak] = height;
        const Tensor logits = floats(row, {kWidth});
        std::vector<double> exps = logits.values();
        for (double& value : exps) value = std::exp(value - height);
        exps[peak] = 0;
        const double others = std::accumulate(exps.begin(), exps.end(), 0.0);
        exps[peak] = -others;

        Tensor loss = empty({});
        Tensor grad = empty({kWidth});
        cross_entropy_with_grad(context(), logits, ids({peak}, {}), loss, grad);
        EXPECT_NEAR(loss.item(), std::log1p(others), 1e-5 * std::log1p(others) + 1e-12);
        std::vector<double> bounds = exps;
        for (double& value : exps) value /= 1 + others;
        // Up to kWidth terms below the smallest normal number are missing from the peak's gradient.
        for (int64_t c = 0; c < kWidth; ++c) {
          bounds[c] = 1e-5 * std::abs(exps[c]) + (c == peak ? kWidth : 1) * 0x1p-126;
        }
        EXPECT_TRUE(all_within(grad.values(), exps, bounds));
      }
    }
  }
}

// One row, stored twice: as dense rows, or as the columns of a matrix.
struct RowLayout {
  int64_t width;
  bool strided = false;
};

// Panels of one and of several spans, and rows of one block, of several, and of several spans.
constexpr RowLayout kLayouts[] = {{2}, {300, true}, {150}, {1056}, {34000}};

class ExtremeRows : public BackendTest {
 protected:
  using Values = std::vector<double>;

  // A row that holds `value` at class `at`, and `others` elsewhere.
  static Values twice(const RowLayout& layout, int64_t at, double value, double others) {
    Values values(2 * layout.width, others);
    values[at] = values[layout.width + at] = value;
    return values;
  }

  static Tensor rows(const RowLayout& layout, const Values& values, DType dtype) {
    return floats(values, {2, layout.width}, dtype, {layout.strided ? Dims{1, 2} : Dims{}});
  }

  static double huge(DType dtype) {
    return rounded(dtype == DType::kFloat64 ? 1.7e308 : 3e38, dtype);
  }
  static DType result_dtype(DType dtype) {
    return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
  }
  static double accuracy(DType dtype) { return dtype == DType::kBFloat16 ? 0x1p-7 : 1e-5; }

  // Calls `check(layout, dtype, at)`, with `at` in the first and in the last part of the row.
  template <class Check>
  static void for_each_case(const Check& check) {
    for (const RowLayout& layout : kLayouts) {
      for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat64}) {
        if (usable(dtype) != dtype) continue;
        for (const int64_t at : {int64_t{0}, layout.width - 1}) {
          // The longest row takes the same way for each dtype, and is slow on the stand-ins.
          if (layout.width > 2000 && (dtype == DType::kBFloat16 || (on_gpu() && at == 0))) continue;
          SCOPED_TRACE(::testing::Message() << layout.width << " classes, dtype "
                                            << static_cast<int>(dtype) << ", class " << at);
          check(layout, dtype, at);
        }
      }
    }
  }
};
LK_ON_EVERY_BACKEND(ExtremeRows, cross_entropy);

TEST_P(ExtremeRows, ASubnormalMaximumIsCountedOnce) {
  for_each_case([&](const RowLayout& layout, DType dtype, int64_t at) {
    const double top = dtype == DType::kFloat64 ? -1e-310 : -1e-39;
    const Tensor logits = rows(layout, twice(layout, at, top, -30), dtype);
    const Tensor target = ids({at, at}, {2});
    const double rest = static_cast<double>(layout.width - 1) * std::exp(-30);
    const auto expect = [&](const Tensor& result, int64_t index, double value) {
      EXPECT_TRUE(all_close({result.values()[index]}, {value}, accuracy(result.dtype())));
    };
    Tensor each = empty({2}, result_dtype(dtype));
    Tensor entropy = empty({2}, result_dtype(dtype));
    Tensor elements = empty(logits.shape(), dtype);
    cross_entropy_with_grad(context(), logits, target, each, elements,
                            {.reduction = Reduction::kNone});
    expect(each, 0, rest);
    expect(elements, at, -rest);
    token_logprobs(context(), logits, target, {each, entropy.output()});
    expect(each, 0, -rest);
    expect(entropy, 0, 31 * rest);
    softmax(context(), logits, elements);
    expect(elements, at, 1);
    log_softmax(context(), logits, elements);
    expect(elements, at, -rest);
    Tensor sums = empty({2}, dtype);
    logsumexp(context(), logits, sums);
    expect(sums, 0, rest);
    Tensor tokens = empty({2}, DType::kInt64);
    Tensor logprobs = empty({2});
    sample_with_logprobs(context(), logits, {.tokens = tokens, .logprobs = logprobs.output()},
                         {.temperature = 0.0});
    expect(logprobs, 0, -rest);
  });
}

// In these rows one class is at `huge` and the others at minus that, so only it has a probability.
TEST_P(ExtremeRows, ALossIsFiniteThoughADifferenceOfLogitsIsNot) {
  for_each_case([&](const RowLayout& layout, DType dtype, int64_t at) {
    const double top = huge(dtype);
    const Tensor logits = rows(layout, twice(layout, at, top, -top), dtype);
    const int64_t low = layout.width - 1 - at;
    const Tensor target = ids({low, low}, {2});
    Tensor loss = empty({2}, result_dtype(dtype));
    Tensor grad = empty(logits.shape(), dtype);
    const auto expect = [&](double scale, double weight, double smoothing) {
      const Tensor weights = floats(Values(layout.width, weight), {layout.width}, loss.dtype());
      const CrossEntropyOptions options{.weight = weights.input(),
                                        .reduction = Reduction::kNone,
                                        .label_smoothing = smoothing,
                                        .logit_scale = scale};
      const double pull = scale * weight * (1 - smoothing / static_cast<double>(layout.width));
      cross_entropy(context(), logits, target, loss, options);
      EXPECT_TRUE(all_close(loss.values(), Values(2, 2 * pull * top)));
      cross_entropy_with_grad(context(), logits, target, loss, grad, options);
      EXPECT_TRUE(all_close(loss.values(), Values(2, 2 * pull * top)));
      EXPECT_TRUE(all_close({grad.values()[at]}, {pull}, accuracy(dtype)));
    };
    expect(0.25, 1, 0);
    expect(3, 0.125, 0.5);
    expect(1e-18, 1000, 0.5);
  });
}

TEST_P(ExtremeRows, SoIsASoftTargetsLossAndGradient) {
  for_each_case([&](const RowLayout& layout, DType dtype, int64_t at) {
    const double top = huge(dtype);
    const Tensor logits = rows(layout, twice(layout, at, top, -top), dtype);
    const int64_t low = layout.width - 1 - at;
    const Tensor target = rows(layout, twice(layout, low, 0.25, 0), dtype);
    const CrossEntropyOptions options{.reduction = Reduction::kNone};
    Tensor loss = empty({2}, result_dtype(dtype));
    Tensor grad = empty(logits.shape(), dtype);
    cross_entropy(context(), logits, target, loss, options);
    EXPECT_TRUE(all_close(loss.values(), Values(2, top / 2)));
    cross_entropy_backward(context(), logits, target, {}, 0.25, {.target = grad.output()}, options);
    EXPECT_TRUE(all_close(grad.values(), twice(layout, at, 0, top / 2), accuracy(dtype)));
  });
}

TEST_P(ExtremeRows, SoIsALogProbabilityAtAHighTemperature) {
  for_each_case([&](const RowLayout& layout, DType dtype, int64_t at) {
    const double top = huge(dtype);
    const Tensor logits = rows(layout, twice(layout, at, top, -top), dtype);
    const int64_t low = layout.width - 1 - at;
    const Tensor target = ids({low, low}, {2});
    Tensor logprobs = empty({2}, result_dtype(dtype));
    Tensor entropy = empty({2}, result_dtype(dtype));
    Tensor grad = empty(logits.shape(), dtype);
    token_logprobs(context(), logits, target, {logprobs, entropy.output()}, {.temperature = 4});
    EXPECT_TRUE(all_close(logprobs.values(), Values(2, -top / 2)));
    EXPECT_TRUE(all_close(entropy.values(), {0, 0}));
    token_logprobs_backward(context(), logits, target, {1.0, 1.0}, grad, {.temperature = 4});
    Values expected = twice(layout, at, -0.25, 0);
    expected[low] = expected[layout.width + low] = 0.25;
    EXPECT_TRUE(all_close(grad.values(), expected));
  });
}

TEST_P(ExtremeRows, AZLossIsFiniteThoughTheSquareIsNot) {
  Tensor loss = empty({});
  cross_entropy(context(), floats({1e20, 0}, {2}), ids({0}, {}), loss, {.z_loss = 1e-4});
  EXPECT_TRUE(all_close(loss.values(), {1e36}));
}

}  // namespace
}  // namespace logitkit::test
