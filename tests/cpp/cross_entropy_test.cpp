// What cross-entropy means at its edges.
#include <cmath>
#include <cstring>

#include "core/memory.h"
#include "support/backend.h"

namespace logitkit::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::IsNan;
using Values = std::vector<double>;

const Values kA = {1, 2, 3, 1, 0, -1};
constexpr CrossEntropyOptions kNone{.reduction = Reduction::kNone};
constexpr CrossEntropyOptions kSum{.reduction = Reduction::kSum};

Values sines() {
  Values values(12);
  for (int i = 0; i < 12; ++i) values[i] = std::sin(i);
  return values;
}

class CrossEntropy : public BackendTest {
 protected:
  struct Result {
    Values loss;
    Values grad;
  };

  // Runs the plain, the fused and the two-step form, which must agree: the losses to the bit, and
  // the gradients but for the rounding of the fused form's rescaled exponentials.
  Result run(const Tensor& logits, const Tensor& target, const CrossEntropyOptions& options = {},
             const NumberOrView& upstream = 1.0) {
    Dims positions;
    const int rank = logits.shape().size();
    const int axis = (options.dim.value_or(1) + rank) % rank;
    int64_t count = 1;
    for (int i = 0; i < rank; ++i) {
      if (i != axis) positions.push_back(logits.shape()[i]);
      if (i != axis) count *= logits.shape()[i];
    }
    const Dims loss_shape = options.reduction == Reduction::kNone ? positions : Dims{};
    const auto fresh = [&](const Dims& shape) { return empty(shape, logits.dtype()); };
    Tensor loss = fresh(loss_shape);
    cross_entropy(context(), logits, target, loss, options);

    Tensor fused_loss = fresh(loss_shape);
    Tensor fused_grad = fresh(logits.shape());
    cross_entropy_with_grad(context(), logits, target, fused_loss, fused_grad, options, upstream);
    EXPECT_TRUE(all_close(fused_loss.values(), loss.values(), 0));

    Tensor stats = empty({kCrossEntropyStats, count});
    cross_entropy_forward(context(), logits, target, fused_loss, stats, options);
    EXPECT_TRUE(all_close(fused_loss.values(), loss.values(), 0));
    for (int repeat = 0; repeat < 2; ++repeat) {
      Tensor grad = fresh(logits.shape());
      cross_entropy_backward(context(), logits, target, stats.input(), upstream, {grad.output()},
                             options);
      EXPECT_TRUE(all_close(grad.values(), fused_grad.values(), 1e-6));
    }
    return {loss.values(), fused_grad.values()};
  }

  // One row, as given and padded with masked classes to the widths of the other kernels.
  Result run_row(const Values& row, int64_t target, const CrossEntropyOptions& options = {},
                 DType dtype = DType::kFloat32) {
    const auto size = std::ssize(row);
    const Tensor id = ids({target}, {});
    Result result = run(floats(row, {size}, dtype), id, options);
    for (const int64_t width : {77, 5003}) {
      Values padded = row;
      padded.resize(width, -kInf);
      Result wide = run(floats(padded, {width}, dtype), id, options);
      wide.grad.resize(size);
      EXPECT_TRUE(all_close(wide.loss, result.loss, 1e-6)) << "width " << width;
      EXPECT_TRUE(all_close(wide.grad, result.grad, 1e-6)) << "width " << width;
    }
    return result;
  }
};
LK_ON_EVERY_BACKEND(CrossEntropy, cross_entropy);

TEST_P(CrossEntropy, IgnoredLabelsLeaveTheDenominator) {
  for (const DType dtype : {DType::kInt8, DType::kInt16, DType::kInt32, DType::kInt64}) {
    EXPECT_TRUE(
        all_close(run(floats(sines(), {3, 4}), ids({2, -100, 1}, {3}, dtype)).loss, {1.1282307}));
  }
}

TEST_P(CrossEntropy, IgnoreIndexMayBeARealClass) {
  EXPECT_TRUE(
      all_close(run(floats(kA, {2, 3}), ids({2, 0}, {2}), {.ignore_index = 0}).loss, {0.407606}));
}

TEST_P(CrossEntropy, IdsCompareByValueNotByBits) {
  Values row(200);
  row[156] = 2;
  const Tensor logits = floats(row, {1, 200});
  const Tensor target = ids({156}, {1}, DType::kUInt8);  // -100 has the same eight bits.
  const double lse = std::log(199 + std::exp(2));
  EXPECT_TRUE(all_close(run(logits, target).loss, {lse - 2}));
  EXPECT_TRUE(all_close(run(logits, target, {.label_smoothing = 0.1}).loss,
                        {lse - 0.9 * 2 - 0.1 * 2 / 200}));
}

TEST_P(CrossEntropy, NothingCountedGivesAMeanOfNanASumOfZeroAndNoGradient) {
  const Tensor logits = floats(kA, {2, 3});
  const Tensor ignored = ids({-100, -100}, {2});
  const Result mean = run(logits, ignored);
  EXPECT_THAT(mean.loss, ElementsAre(IsNan()));
  EXPECT_THAT(mean.grad, Each(0));
  EXPECT_THAT(run(logits, ignored, kSum).loss, ElementsAre(0));
  EXPECT_THAT(run(empty({0, 3}), ids({}, {0})).loss, ElementsAre(IsNan()));
  EXPECT_THAT(run(empty({0, 3}), ids({}, {0}), kSum).loss, ElementsAre(0));
  EXPECT_THAT(run(empty({0, 3}), empty({0, 3})).loss, ElementsAre(IsNan()));
  EXPECT_THAT(run(empty({2, 3, 0}), ids({}, {2, 0}), kNone).loss, ElementsAre());
}

TEST_P(CrossEntropy, AZeroDenominatorGivesNanAndNoGradient) {
  const Tensor weight = floats({0, 1, 0}, {3});
  for (const CrossEntropyOptions& options :
       {CrossEntropyOptions{.weight = weight.input()},
        CrossEntropyOptions{.weight = weight.input(), .label_smoothing = 0.1},
        CrossEntropyOptions{.normalizer = 0.0}}) {
    const Result result = run(floats(kA, {2, 3}), ids({2, 0}, {2}), options);
    EXPECT_THAT(result.loss, ElementsAre(IsNan()));
    EXPECT_THAT(result.grad, Each(0));
  }
}

TEST_P(CrossEntropy, NanInAnIgnoredRowReachesNothing) {
  for (const int64_t width : {3, 77, 5003}) {
    Values values(2 * width, kNaN);
    std::fill_n(values.begin(), width, 0);
    const Result result =
        run(floats(values, {2, width}), ids({0, -100}, {2}),
            {.reduction = Reduction::kNone, .label_smoothing = 0.1, .z_loss = 1e-30},
            floats({1, kNaN}, {2}).input());
    EXPECT_TRUE(all_close(result.loss, {std::log(width), 0}));
    EXPECT_THAT(Values(result.grad.begin() + width, result.grad.end()), Each(0));
  }
}

TEST_P(CrossEntropy, WeightsAndSmoothingCombineAsInPyTorch) {
  const Tensor weight = floats({1, 2, 3}, {3});
  const Result result = run(floats(kA, {2, 3}), ids({2, -100}, {2}),
                            {.weight = weight.input(), .label_smoothing = 0.1});
  EXPECT_TRUE(all_close(result.loss, {0.438464}));
  EXPECT_TRUE(all_close(result.grad, {0.075918, 0.214349, -0.290267, 0, 0, 0}));
}

TEST_P(CrossEntropy, ASoftTargetNeedNotSumToOneAndItsMeanDividesByPositions) {
  const Tensor logits = floats(kA, {2, 3});
  const Tensor target = floats({0, 0, 2, 0.5, 0, 0}, {2, 3});
  const Tensor weight = floats({1, 2, 3}, {3});
  const CrossEntropyOptions options{.weight = weight.input(), .ignore_index = 0};
  constexpr double kBest = 0.407606;
  EXPECT_TRUE(all_close(run(logits, target, options).loss, {(6 + 0.5) * kBest / 2}));

  Tensor grad = empty({2, 3});
  cross_entropy_backward(context(), logits, target, {}, 2.0, {.target = grad.output()}, options);
  EXPECT_TRUE(all_close(grad.values(), {kBest + 2, 2 * (kBest + 1), 3 * kBest, kBest,
                                        2 * (kBest + 1), 3 * (kBest + 2)}));
}

TEST_P(CrossEntropy, AZeroProbabilityOrWeightSilencesMinusInfinity) {
  const Tensor logits = floats({-kInf, 0}, {2});
  const Tensor weight = floats({0, 1}, {2});
  EXPECT_THAT(run(logits, floats({0, 1}, {2})).loss, ElementsAre(0));
  EXPECT_THAT(run(logits, floats({1, 1}, {2}), {.weight = weight.input()}).loss, ElementsAre(0));
  EXPECT_THAT(run(logits, ids({1}, {}), {.weight = weight.input(), .label_smoothing = 0.5}).loss,
              ElementsAre(0));
}

TEST_P(CrossEntropy, AMaskedClassHasNoGradient) {
  const Result result = run_row({0, 0, -kInf}, 0);
  EXPECT_TRUE(all_close(result.loss, {0.693147}));
  EXPECT_TRUE(all_close(result.grad, {-0.5, 0.5, 0}));
}

TEST_P(CrossEntropy, TheOnlyUnmaskedClassCostsNothingWhereverItStands) {
  for (const int64_t target : {0, 4096, 54321, 99999}) {
    Values row(100000, -kInf);
    row[target] = -3;
    const Result result = run(floats(row, {1, 100000}), ids({target}, {1}));
    EXPECT_THAT(result.loss, ElementsAre(0));
    EXPECT_TRUE(all_close(result.grad, Values(100000)));
  }
}

TEST_P(CrossEntropy, MassOnAMaskedClassCostsInfinityWithAFiniteGradient) {
  const Result result = run_row({0, 0, -kInf}, 2);
  EXPECT_THAT(result.loss, ElementsAre(kInf));
  EXPECT_TRUE(all_close(result.grad, {0.5, 0.5, -1}));
  const Result smoothed = run(floats({0, 0, -kInf}, {3}), ids({0}, {}), {.label_smoothing = 0.3});
  EXPECT_THAT(smoothed.loss, ElementsAre(kInf));
  EXPECT_TRUE(all_close(smoothed.grad, {-0.3, 0.4, -0.1}));
}

TEST_P(CrossEntropy, AnUnfitRowIsNanAndLeavesTheOthersAlone) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    for (const int64_t width : {3, 77, 5003}) {
      Values values(5 * width);
      values[width - 1] = kNaN;
      values[width + 1] = kInf;
      std::fill_n(values.begin() + 2 * width, 2 * width, -kInf);
      values[3 * width] = 0;
      values[4 * width - 1] = -kNaN;
      const Result result =
          run(floats(values, {5, width}, dtype), ids({0, 0, 0, 0, 0}, {5}), kNone);
      EXPECT_TRUE(all_close(result.loss, {kNaN, kNaN, kNaN, kNaN, std::log(width)}, 1e-2));
      EXPECT_TRUE(
          all_close({result.grad.begin(), result.grad.end() - width}, Values(4 * width, kNaN)));
    }
  }
}

TEST_P(CrossEntropy, HugeLogitsDoNotOverflow) {
  EXPECT_TRUE(all_close(run_row({1e8, 1e8}, 0).loss, {0.693147}));
  EXPECT_TRUE(all_close(run_row({3e38, 3e38, -3e38}, 0, {.logit_scale = 4}).loss, {0.693147}));
}

TEST_P(CrossEntropy, AConfidentRowKeepsItsRelativeAccuracy) {
  const Result result = run_row({20, 0}, 0);
  EXPECT_TRUE(all_close(result.loss, {2.0611536e-9}));
  EXPECT_TRUE(all_close(result.grad, {-2.0611536e-9, 2.0611536e-9}));
  EXPECT_TRUE(all_close(run(floats({20, 0}, {2}), floats({1, 0}, {2})).loss, {2.0611536e-9}));

  const Result half = run_row({8, 0}, 0, {}, DType::kBFloat16);
  const double slope = rounded(3.35350e-4, DType::kBFloat16);
  EXPECT_THAT(half.loss, ElementsAre(rounded(3.35406e-4, DType::kBFloat16)));
  EXPECT_THAT(half.grad, ElementsAre(-slope, slope));
}

TEST_P(CrossEntropy, NoSumIsKeptInHalfPrecision) {
  Tensor loss = empty({}, DType::kFloat16);
  cross_entropy(context(), floats(Values(200000), {2, 4, 25000}, DType::kFloat16),
                ids(std::vector<int64_t>(50000), {2, 25000}), loss);
  EXPECT_EQ(loss.item(), rounded(1.386294, DType::kFloat16));
}

TEST_P(CrossEntropy, AHalfPrecisionResultIsTheFloatResultRoundedOnce) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const Tensor logits = floats(sines(), {3, 4}, dtype);
    const Tensor target = ids({2, 0, 1}, {3});
    Tensor wide = empty({});
    cross_entropy(context(), logits, target, wide);
    EXPECT_THAT(run(logits, target).loss, ElementsAre(rounded(wide.item(), dtype)));
  }
}

TEST_P(CrossEntropy, RowsMayLiePastTwoToThe32Elements) {
  if (!has_room_for_gigabytes(device())) GTEST_SKIP() << "it needs 8 GiB";
  constexpr int64_t kStride = (int64_t{1} << 31) + 8;
  for (const int64_t width : {4, 5000}) {
    const Memory memory(device(), (2 * kStride + width) * sizeof(Float16));
    for (int64_t n = 0; n < 3; ++n) {
      std::vector<Float16> row(width);
      if (n == 2) row[0] = {0x3C00};  // 1.0
      memory.write(n * kStride * sizeof(Float16), row.data(), width * sizeof(Float16));
    }
    const ConstView logits{memory.data(), DType::kFloat16, {3, width}, {kStride, 1}, device()};
    Tensor loss = empty({3});
    cross_entropy(context(), logits, ids({0, 0, 0}, {3}), loss, kNone);
    const double last = std::log(static_cast<double>(width - 1) + std::exp(1)) - 1;
    EXPECT_TRUE(all_close(loss.values(), {std::log(width), std::log(width), last}));
  }
}

TEST_P(CrossEntropy, ASliceOfTimeStepsIsReadWhereItLies) {
  Values values;
  for (const int i : {0, 1, 2, 3, 4, 5, 9, 10, 11, 12, 13, 14}) values.push_back(i * i / 50.0);
  const Result result = run(floats(values, {2, 2, 3}, DType::kFloat32, {{9, 3, 1}}),
                            ids({0, 0, 0, 0}, {2, 2}), {.dim = -1, .reduction = Reduction::kNone});
  EXPECT_TRUE(all_close(result.loss, {1.132527, 1.260561, 1.544969, 1.700729}));
}

TEST_P(CrossEntropy, UpstreamMayBePerPositionOrExpanded) {
  const Tensor logits = floats({0, 0, 0, 0}, {2, 2});
  const Tensor target = ids({0, 1}, {2});
  EXPECT_THAT(run(logits, target, kNone, floats({2, -4}, {2}).input()).grad,
              ElementsAre(-1, 1, -2, 2));
  EXPECT_THAT(run(logits, target, kNone, floats({6, 6}, {2}, DType::kFloat32, {{0}}).input()).grad,
              ElementsAre(-3, 3, 3, -3));
  EXPECT_THAT(run(logits, target, {}, 8.0).grad, ElementsAre(-2, 2, 2, -2));
}

TEST_P(CrossEntropy, SoftcapFollowsTheScaleAndInfinitiesBypassIt) {
  EXPECT_TRUE(all_close(run_row({0, 0, 0}, 0, {.softcap = 1}).loss, {1.098612}));
  EXPECT_TRUE(all_close(run_row({2000, 0}, 1, {.softcap = 30}).loss, {30}));
  EXPECT_TRUE(all_close(run_row({4, 0}, 1, {.logit_scale = 0.25, .softcap = 2}).loss,
                        {std::log1p(std::exp(2 * std::tanh(0.5)))}));
  EXPECT_TRUE(all_close(run_row({1, 0}, 1, {.softcap = 1e6}).loss, {std::log1p(std::exp(1))}));
  EXPECT_TRUE(all_close(run_row({0, 0, -kInf}, 0, {.softcap = 1}).grad, {-0.5, 0.5, 0}));
  EXPECT_THAT(run_row({0, kInf}, 0, {.softcap = 1}).loss, ElementsAre(IsNan()));
}

TEST_P(CrossEntropy, ZLossIsAddedUnweightedBeforeTheReduction) {
  EXPECT_TRUE(all_close(run_row({1, 2, 3}, 2, {.z_loss = 1e-4}).loss, {0.408767}));
  const Tensor weight = floats({1, 2, 3}, {3});
  EXPECT_TRUE(all_close(
      run(floats(kA, {2, 3}), ids({2, -100}, {2}), {.weight = weight.input(), .z_loss = 1}).loss,
      {0.407606 + 3.407606 * 3.407606 / 3}));
}

TEST_P(CrossEntropy, ANormalizerMakesBatchesSumToTheWholeMean) {
  const Tensor count = ids({2}, {});
  const Result whole = run(floats(kA, {2, 3}), ids({2, 1}, {2}));
  const Result first = run(floats({1, 2, 3}, {1, 3}), ids({2}, {1}), {.normalizer = 2.0});
  const Result last = run(floats({1, 0, -1}, {1, 3}), ids({1}, {1}), {.normalizer = count.input()});
  EXPECT_TRUE(all_close({first.loss[0] + last.loss[0]}, whole.loss));
  EXPECT_TRUE(all_close(last.grad, {whole.grad.begin() + 3, whole.grad.end()}));
}

TEST_P(CrossEntropy, CannBenchsPrototypeMeansTheSame) {
  Tensor loss = empty({});
  cross_entropy_loss(context(), floats(sines(), {3, 4}), ids({2, 7, 1}, {3}), loss, "sum", 7);
  EXPECT_TRUE(all_close(loss.values(), {2 * 1.1282307}));
}

// From this size the CPU writes past its cache, from the first aligned address of each row.
TEST_P(CrossEntropy, AGradientLargerThanTheCacheIsWrittenWhole) {
  if (on_gpu()) GTEST_SKIP() << "a GPU writes gradients of every size alike";
  struct Form {
    DType dtype;
    int64_t width;
    double smoothing;
    bool weighted = false;
    bool soft = false;
  };
  for (const Form& form :
       {Form{DType::kFloat32, 5003, 0.1}, Form{DType::kFloat32, 40009, 0.1, true},
        Form{DType::kFloat32, 5003, 0.1, false, true}, Form{DType::kFloat64, 1031, 0, true, true},
        Form{DType::kFloat32, 300, 0}, Form{DType::kBFloat16, 1031, 0},
        Form{DType::kBFloat16, 5003, 0}, Form{DType::kFloat32, 40009, 0},
        Form{DType::kFloat64, 2048, 0}, Form{DType::kFloat16, 5003, 0.1},
        Form{DType::kFloat32, 21, 0}}) {
    Values row(form.width);
    for (int64_t c = 0; c < form.width; ++c) row[c] = 3 * std::sin(c) + std::log1p(c / 3000);
    const Tensor logits = floats(row, {form.width}, form.dtype);
    Values shares(form.width);
    for (int64_t c = 0; c < form.width; ++c) shares[c] = 1 + std::cos(c);
    const Tensor spread = floats(shares, {form.width}, form.dtype);
    const Tensor label = ids({form.width / 2}, {});
    const ConstView target = form.soft ? spread.input() : label.input();
    CrossEntropyOptions options{.reduction = Reduction::kSum, .label_smoothing = form.smoothing};
    if (form.weighted) options.weight = spread.input();
    Tensor loss = empty({});
    Tensor one_row = empty({form.width}, form.dtype);
    cross_entropy_with_grad(context(), logits, target, loss, one_row, options);
    const std::vector<uint8_t> expected = one_row.bytes();

    const int64_t rows = (int64_t{17} << 20) / std::ssize(expected);
    const Memory grad(device(), rows * expected.size());
    const Dims shape{rows, form.width};
    cross_entropy_with_grad(
        context(), reshaped(logits.input(), shape, {0, 1}),
        form.soft ? reshaped(target, shape, {0, 1}) : reshaped(target, {rows}, {0}), loss,
        {grad.data(), form.dtype, shape, contiguous_strides(shape)}, options);
    for (int64_t n = 0; n < rows; ++n) {
      ASSERT_EQ(std::memcmp(grad.data() + n * expected.size(), expected.data(), expected.size()), 0)
          << "row " << n << " of width " << form.width;
    }
  }
}

// The CPU writes such a gradient while it scans the next row.
TEST_P(CrossEntropy, NeighbouringRowsOfALargeGradientDoNotMix) {
  if (on_gpu()) GTEST_SKIP() << "a GPU writes gradients of every size alike";
  constexpr int64_t kShift = 333;  // The rows are overlapping windows on one array.
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    const int64_t width = dtype == DType::kFloat32    ? 7003
                          : dtype == DType::kBFloat16 ? 40009
                                                      : 8192;
    const int64_t bytes = width * dtype_size(dtype);
    const int64_t rows = (int64_t{17} << 20) / bytes;
    Values values(width + rows * kShift);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = 3 * std::sin(i) + (i % 5001 == 0 ? 9 : 0);
    const Tensor array = floats(values, {std::ssize(values)}, dtype);
    std::vector<int64_t> labels(rows);
    for (int64_t n = 0; n < rows; ++n) labels[n] = n % 7 == 3 ? -100 : n * 1021 % width;
    const Tensor target = ids(labels, {rows});
    const Memory together(device(), rows * bytes);
    const Memory alone(device(), bytes);
    Tensor loss = empty({});
    const auto run = [&](int64_t first, int64_t count, const Memory& grad) {
      ConstView logits = reshaped(array.input(), {count, width}, {kShift, 1});
      ConstView label = reshaped(target.input(), {count}, {1});
      logits.offset += first * kShift * dtype_size(logits.dtype);
      label.offset += first * dtype_size(label.dtype);
      cross_entropy_with_grad(context(), logits, label, loss,
                              {grad.data(), logits.dtype, logits.shape, {logits.shape[1], 1}},
                              {.reduction = Reduction::kSum});
    };
    run(0, rows, together);
    for (int64_t n = 0; n < rows; ++n) {
      run(n, 1, alone);
      ASSERT_EQ(std::memcmp(together.data() + n * bytes, alone.data(), bytes), 0)
          << "row " << n << " of width " << width;
    }
  }
}

}  // namespace
}  // namespace logitkit::test
