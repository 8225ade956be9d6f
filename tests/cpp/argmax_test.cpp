#include "logitkit/argmax.h"

#include <algorithm>
#include <cmath>

#include "core/layout.h"
#include "oracle/sample.h"
#include "support/backend.h"
#include "support/rows.h"

namespace logitkit::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Argmax : public BackendTest {
 protected:
  using Search = void (*)(Context&, const ConstView&, const View&, std::optional<int>);

  std::vector<int64_t> run(Search search, const Tensor& input, std::optional<int> dim) {
    const int rank = input.shape().size();
    Tensor out =
        empty(dim ? without_axis(input.shape(), (*dim + rank) % rank) : Dims{}, DType::kInt64);
    search(context(), input, out, dim);
    return out.integers();
  }
};
LK_ON_EVERY_BACKEND(Argmax, argmax);

TEST_P(Argmax, TheFirstNaNWinsWhateverItsSign) {
  for (const DType dtype : float_types()) {
    const Tensor x = floats({1, kNaN, 2, .5, -kNaN, 0, 5, kNaN}, {2, 4}, dtype);
    EXPECT_THAT(run(argmax, x, -1), ElementsAre(1, 0));
    EXPECT_THAT(run(argmin, x, -1), ElementsAre(1, 0));
    EXPECT_THAT(run(count_nan, x, -1), ElementsAre(1, 2));
    EXPECT_THAT(run(argmax, x, {}), ElementsAre(1));
    EXPECT_THAT(run(count_nan, x, {}), ElementsAre(3));
    Tensor values = empty({2, 1}, dtype);
    Tensor indices = empty({2, 1}, DType::kInt64);
    max(context(), x, values, indices, -1);
    EXPECT_TRUE(all_close(values.values(), {kNaN, kNaN}));
    EXPECT_THAT(indices.integers(), ElementsAre(1, 0));
  }
}

TEST_P(Argmax, TiesAndSignedZerosAndMaskedRowsGoToTheLowestIndex) {
  const Tensor x = floats({2, 7, 7, -1, -0.0, 0, -kInf, -kInf, -kInf, 1, 0, -0.0}, {4, 3});
  EXPECT_THAT(run(argmax, x, 1), ElementsAre(1, 1, 0, 0));
  EXPECT_THAT(run(argmin, x, 1), ElementsAre(0, 0, 0, 1));
}

TEST_P(Argmax, OppositeInfinitiesAreNoNaN) {
  std::vector<double> values(500, -kInf);
  values[300] = values[400] = kInf;
  EXPECT_THAT(run(argmax, floats(values, {500}), 0), ElementsAre(300));
}

TEST_P(Argmax, AnEmptyAxisIsRefusedButHasNoNaN) {
  const Tensor x = floats({}, {2, 0});
  EXPECT_THAT(message_of<ValueError>([&] { run(argmax, x, 1); }), HasSubstr("axis 1 is empty"));
  EXPECT_THROW(run(argmin, x, {}), ValueError);
  Tensor values = empty({2});
  Tensor indices = empty({2}, DType::kInt64);
  EXPECT_THROW(max(context(), x, values, indices, 1), ValueError);
  EXPECT_THAT(run(count_nan, x, 1), ElementsAre(0, 0));
  EXPECT_THAT(run(argmax, x, 0), ElementsAre());
}

TEST_P(Argmax, WrongArgumentsAreNamed) {
  const Tensor x = floats({1, 2}, {1, 2});
  Tensor out = empty({2}, DType::kInt64);
  EXPECT_THAT(message_of<ValueError>([&] { argmax(context(), x, out, 2); }), HasSubstr("dim is 2"));
  EXPECT_THAT(message_of<ValueError>([&] { argmax(context(), x, out, 1); }),
              HasSubstr("indices has shape (2,)"));
  EXPECT_THAT(message_of<TypeError>([&] { argmax(context(), ids({1}, {1}), out, 0); }),
              HasSubstr("input is int64"));
}

TEST_P(Argmax, RandomLayoutsMatchASort) {
  Random random(1);
  for (int trial = 0; trial < 80; ++trial) {
    int axis = 0;
    const Dims shape = random_shape(random, axis);
    std::vector<double> given = random_logits(random, element_count(shape));
    for (int64_t i = random.pick({0, 0, 1, 40}); i > 0; --i) {
      given[random.below(std::ssize(given))] = random.pick({kNaN, -kNaN, kInf});
    }
    const Tensor x = floats(given, shape, random.pick_from(float_types()), random.placement(shape));
    context().set_num_threads(1 + trial % 3);
    const bool largest = trial % 2 == 0;
    const std::vector<double> stored = x.values();
    std::vector<double> keys = stored;
    for (double& key : keys) key = largest ? key : -key;

    const AxisRows rows(shape, axis);
    std::vector<int64_t> best;
    std::vector<double> best_values;
    std::vector<int64_t> nans;
    for (int64_t row = 0; row < rows.count; ++row) {
      const std::vector<double> own = rows.row(keys, row);
      best.push_back(oracle::ranking(own)[0]);
      best_values.push_back(stored[rows.at(row, best.back())]);
      nans.push_back(std::count_if(own.begin(), own.end(), [](double v) { return std::isnan(v); }));
    }
    const Dims reduced = without_axis(shape, axis);
    Tensor values = empty(reduced, x.dtype(), random.placement(reduced));
    Tensor indices = empty(reduced, DType::kInt64, random.placement(reduced));
    (largest ? max : min)(context(), x, values, indices, axis);
    ASSERT_EQ(indices.integers(), best) << trial;
    ASSERT_TRUE(all_close(values.values(), best_values, 0)) << trial;
    ASSERT_EQ(run(count_nan, x, axis), nans) << trial;
    ASSERT_THAT(run(largest ? argmax : argmin, x, {}), ElementsAre(oracle::ranking(keys)[0]));
  }
}

}  // namespace
}  // namespace logitkit::test
