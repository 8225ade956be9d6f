#include "logitkit/compare.h"

#include <algorithm>
#include <cmath>

#include "support/backend.h"
#include "support/random.h"

#if LOGITKIT_WITH_CUDA
#include "support/graph.h"
#endif

namespace logitkit::test {
namespace {

using ::testing::HasSubstr;

class Compare : public BackendTest {
 protected:
  Comparison of(const std::vector<double>& actual, const std::vector<double>& golden,
                const CompareOptions& options = {}, DType dtype = DType::kFloat32) {
    const Dims shape{std::ssize(actual)};
    return compare(context(), floats(actual, shape, usable(dtype)),
                   floats(golden, shape, usable(DType::kFloat64)), options);
  }
};
LK_ON_EVERY_BACKEND(Compare, compare);

TEST_P(Compare, OneNanFailsAndIsTheWorstElement) {
  for (const CompareRule rule : {CompareRule::kClose, CompareRule::kCann}) {
    const Comparison found = of({1, 2.00001, kNaN, 4}, {1, 2, 3, 4}, {.rule = rule});
    EXPECT_FALSE(found.passed);
    EXPECT_EQ(found.nan_count, 1);
    EXPECT_EQ(found.mismatch_count, 1);
    EXPECT_EQ(found.worst_index, Dims{2});
    EXPECT_TRUE(all_close({found.max_abs, found.mere, found.mare}, {kNaN, kNaN, kNaN}));
  }
}

TEST_P(Compare, NansMatchOnlyOnRequestAndInTheSamePlace) {
  EXPECT_FALSE(of({kNaN, 1}, {kNaN, 1}).passed);
  const Comparison matched = of({kNaN, 1}, {kNaN, 1}, {.equal_nan = true});
  EXPECT_TRUE(matched.passed);
  EXPECT_EQ(matched.max_abs, 0);
  EXPECT_EQ(matched.nan_count + matched.golden_nan_count, 2);
  EXPECT_EQ(of({kNaN, 1}, {1, kNaN}, {.equal_nan = true}).mismatch_count, 2);
}

TEST_P(Compare, OnlyEqualInfinitiesMatch) {
  const Comparison equal = of({kInf, -kInf, 1}, {kInf, -kInf, 1}, {.atol = 0, .rtol = 0});
  EXPECT_TRUE(equal.passed);
  EXPECT_EQ(equal.mere, 0);
  EXPECT_EQ(equal.inf_count, 2);
  const Comparison unequal = of({0, 1, kInf, kInf}, {0, kInf, -kInf, 1}, {.rtol = 0.5});
  EXPECT_EQ(unequal.mismatch_count, 3);
  EXPECT_EQ(unequal.golden_inf_count, 2);
  EXPECT_EQ(unequal.worst_index, Dims{1});
  EXPECT_TRUE(all_close({unequal.max_abs, unequal.mare}, {kInf, kInf}));
}

TEST_P(Compare, MaskedLogitsAreCountedAndHideNoMismatch) {
  std::vector<double> golden(3000, -kInf);
  for (size_t i = 0; i < golden.size(); i += 10) golden[i] = 1;
  std::vector<double> actual = golden;
  actual[1500] = 1.5;
  const Comparison finite = of(actual, golden);
  EXPECT_EQ(finite.inf_count, 2700);
  EXPECT_EQ(finite.golden_inf_count, 2700);
  EXPECT_EQ(finite.mismatch_count, 1);
  EXPECT_EQ(finite.worst_index, Dims{1500});
  actual[2001] = kInf;
  actual[2501] = 0;
  const Comparison unmasked = of(actual, golden);
  EXPECT_EQ(unmasked.inf_count, 2699);
  EXPECT_EQ(unmasked.mismatch_count, 3);
  EXPECT_EQ(unmasked.worst_index, Dims{2001});
}

TEST_P(Compare, TheCoarserDtypeSetsTheTolerance) {
  const std::pair<DType, double> rtols[] = {{DType::kBFloat16, 1.6e-2},
                                            {DType::kFloat16, 1e-3},
                                            {DType::kFloat32, 1.3e-6},
                                            {DType::kFloat64, 1e-7}};
  for (const auto& [dtype, rtol] : rtols) {
    if (usable(dtype) != dtype) continue;
    EXPECT_TRUE(of({1024}, {1024 * (1 + 0.95 * rtol)}, {}, dtype).passed);
    EXPECT_FALSE(of({1024}, {1024 * (1 + 1.05 * rtol)}, {}, dtype).passed);
  }
  EXPECT_TRUE(of({3}, {2}, {.atol = 0.5, .rtol = 0.25}).passed);
  EXPECT_FALSE(of({3}, {2}, {.atol = 0.5, .rtol = 0.24}).passed);
}

TEST_P(Compare, CannBoundsBothTheMeanAndTheLargestError) {
  const std::pair<DType, double> thresholds[] = {
      {DType::kBFloat16, 0x1p-7}, {DType::kFloat16, 0x1p-10}, {DType::kFloat32, 0x1p-13}};
  const std::vector<double> ones(100, 1.0);
  const CompareOptions cann{.rule = CompareRule::kCann};
  for (const auto& [dtype, t] : thresholds) {
    EXPECT_TRUE(of(ones, std::vector(100, 1 + 0.9 * t), cann, dtype).passed);
    EXPECT_FALSE(of(ones, std::vector(100, 1 + 1.1 * t), cann, dtype).passed);
    std::vector<double> outlier = ones;
    outlier[37] = 1 + 9 * t;
    EXPECT_TRUE(of(ones, outlier, cann, dtype).passed);
    outlier[37] = 1 + 12 * t;
    EXPECT_FALSE(of(ones, outlier, cann, dtype).passed);
  }
}

TEST_P(Compare, IntegersCompareExactlyAndByValue) {
  for (const DType dtype : kIdTypes) {
    const Tensor actual = ids({1, 100, 0}, {3}, dtype);
    EXPECT_TRUE(compare(context(), actual, ids({1, 100, 0}, {3})).passed);
    EXPECT_TRUE(compare(context(), actual, floats({1, 100, 0}, {3})).passed);
    EXPECT_EQ(compare(context(), actual, ids({1, 103, -2}, {3})).max_abs, 3);
  }
  const int64_t large = int64_t{1} << 62;
  const CompareOptions cann{.rule = CompareRule::kCann};
  EXPECT_FALSE(compare(context(), ids({large + 1}, {}), ids({large}, {}), cann).passed);
  EXPECT_TRUE(compare(context(), ids({large}, {}), ids({large}, {}), cann).passed);
  EXPECT_EQ(compare(context(), ids({-1}, {1}, DType::kUInt64), ids({-1}, {1})).max_abs, 0x1p64);
  Tensor mask = empty({2}, DType::kBool);
  mask.set_bytes({1, 0});
  EXPECT_EQ(compare(context(), mask, ids({1, 1}, {2})).worst_index, Dims{1});
}

TEST_P(Compare, AgreesWithAPlainLoopAtAnyDtypeAndLayout) {
  Random random(7);
  for (int trial = 0; trial < 30; ++trial) {
    const Dims shape{random.pick<int64_t>({1, 3, 40}), random.pick<int64_t>({1, 7, 128, 515})};
    const int64_t count = shape[0] * shape[1];
    std::vector<double> values = random.normals(count, 3);
    values[random.below(count)] = random.pick({-kInf, 0.0});
    const Tensor golden =
        floats(values, shape, random.pick_from(float_types()), random.placement(shape));
    values[random.below(count)] += 0.5;
    const Tensor actual =
        floats(values, shape, random.pick_from(float_types()), random.placement(shape));

    const std::vector<double> a = actual.values();
    const std::vector<double> g = golden.values();
    Comparison wanted{.worst_index = {0, 0}};
    for (int64_t i = 0; i < count; ++i) {
      if (a[i] == g[i]) continue;
      const double difference = std::abs(a[i] - g[i]);
      wanted.mere += difference / (std::abs(g[i]) + 1e-7) / count;
      wanted.mare = std::max(wanted.mare, difference / (std::abs(g[i]) + 1e-7));
      wanted.mismatch_count += difference > 1e-4 + 1e-3 * std::abs(g[i]) ? 1 : 0;
      if (difference > wanted.max_abs) wanted.worst_index = {i / shape[1], i % shape[1]};
      wanted.max_abs = std::max(wanted.max_abs, difference);
    }
    const Comparison found = compare(context(), actual, golden, {.atol = 1e-4, .rtol = 1e-3});
    EXPECT_TRUE(all_close({found.mere, found.mare, found.max_abs},
                          {wanted.mere, wanted.mare, wanted.max_abs}, 1e-12));
    EXPECT_EQ(found.worst_index, wanted.worst_index);
    EXPECT_EQ(found.mismatch_count, wanted.mismatch_count);
  }
}

TEST_P(Compare, NeitherThreadsNorLayoutChangeABitOrBreakATie) {
  Random random(1);
  const Dims shape{300, 331};
  std::vector<double> a = random.normals(300 * 331, 1);
  std::vector<double> g = random.normals(300 * 331, 1);
  for (const int tied : {331 * 150 + 5, 331 * 150 + 9, 331 * 299}) {
    a[tied] = 100;
    g[tied] = 1;
  }
  const Tensor golden = floats(g, shape);
  const Tensor transposed = floats(a, shape, DType::kFloat32, {{1, 300}});
  const double mere = compare(context(), floats(a, shape), golden).mere;
  for (const int threads : {1, 3}) {
    context().set_num_threads(threads);
    const Comparison found = compare(context(), transposed, golden);
    EXPECT_EQ(found.mere, mere);
    EXPECT_EQ(found.worst_index, (Dims{150, 5}));
  }
}

TEST_P(Compare, NoElementsPass) {
  const Comparison found = compare(context(), empty({0, 3}), empty({0, 3}));
  EXPECT_TRUE(found.passed);
  EXPECT_EQ(found.mere, 0);
  EXPECT_TRUE(found.worst_index.empty());
}

TEST_P(Compare, WrongArgumentsAreNamed) {
  EXPECT_THAT(message_of<ValueError>([&] {
                compare(context(), empty({1, 3}), empty({3}));
              }),
              HasSubstr("actual has shape (1, 3), but golden has shape (3,)"));
  const Tensor complex = empty({1}, DType::kComplex64);
  EXPECT_THAT(message_of<TypeError>([&] { compare(context(), empty({1}), complex); }),
              HasSubstr("golden is complex64"));
  EXPECT_THAT(message_of<ValueError>([&] { of({1}, {1}, {.atol = -1}); }), HasSubstr("atol is -1"));
  EXPECT_THAT(message_of<ValueError>([&] { of({1}, {1}, {.rtol = kNaN}); }),
              HasSubstr("rtol is nan"));
  const CompareOptions both{.rule = CompareRule::kCann, .atol = 1};
  EXPECT_THAT(message_of<ValueError>([&] { of({1}, {1}, both); }), HasSubstr("own thresholds"));
#if LOGITKIT_WITH_CUDA
  if (on_cuda()) {
    const Tensor one = floats({1}, {1});
    const Graph graph(context(), [&] { EXPECT_THROW(compare(context(), one, one), ValueError); });
  }
#endif
}

}  // namespace
}  // namespace logitkit::test
