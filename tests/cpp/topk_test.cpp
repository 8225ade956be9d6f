#include "logitkit/topk.h"

#include <algorithm>

#include "core/layout.h"
#include "oracle/sample.h"
#include "support/backend.h"
#include "support/rows.h"

namespace logitkit::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class Topk : public BackendTest {
 protected:
  std::vector<int64_t> indices_of(const std::vector<double>& row, int64_t k) {
    Tensor values = empty({std::max<int64_t>(k, 0)});
    Tensor indices = empty(values.shape(), DType::kInt64);
    topk(context(), floats(row, {std::ssize(row)}), k, values, indices);
    return indices.integers();
  }
};
LK_ON_EVERY_BACKEND(Topk, topk);

TEST_P(Topk, NaNIsAboveInfinityAndTiesGoByLowestIndex) {
  EXPECT_THAT(indices_of({1, kInf, 3, -kNaN, 3, kNaN, -0.0, 0}, 8),
              ElementsAre(3, 5, 1, 2, 4, 0, 6, 7));
  EXPECT_THAT(indices_of({2, 2, 5, 2}, 2), ElementsAre(2, 0));
}

TEST_P(Topk, IndicesAreDistinctEvenAmongMaskedValues) {
  std::vector<double> row(20000, -kInf);
  row[7777] = 0;
  EXPECT_THAT(indices_of(row, 4), ElementsAre(7777, 0, 1, 2));
}

TEST_P(Topk, RisingLevelAndTiedRowsMatchASort) {
  for (const int64_t size : {4, 45, 200, 20000}) {
    for (const int64_t steps : {size, int64_t{7}, int64_t{1}}) {
      std::vector<double> row(size);
      for (int64_t i = 0; i < size; ++i) row[i] = static_cast<double>(int64_t{i * steps / size});
      for (const double odd : {0.0, kInf, kNaN}) {
        row[size / 3] = odd;
        const std::vector<int64_t> order = oracle::ranking(row);
        for (const int64_t k : {int64_t{2}, std::min<int64_t>(size, 50), size / 2}) {
          ASSERT_EQ(indices_of(row, k), std::vector(order.begin(), order.begin() + k))
              << k << " of " << size << " in " << steps << " steps, with " << odd;
        }
      }
    }
  }
}

// On a GPU several blocks share each of these rows.
TEST_P(Topk, LongRandomRowsMatchASort) {
  Random random(11);
  for (int trial = 0; trial < 12; ++trial) {
    const int64_t size = random.pick({16384, 25001, 70001});
    const Tensor row = floats(random_logits(random, size), {size}, random.pick_from(float_types()));
    const std::vector<int64_t> order = oracle::ranking(row.values());
    for (const int64_t k : {1, 50, 700}) {
      Tensor values = empty({k}, row.dtype());
      Tensor indices = empty({k}, DType::kInt64);
      topk(context(), row, k, values, indices);
      ASSERT_EQ(indices.integers(), std::vector(order.begin(), order.begin() + k)) << trial;
    }
  }
}

TEST_P(Topk, ThreadsThatShareOneRowGiveTheSameResult) {
  if (on_gpu()) GTEST_SKIP() << "a GPU shares shorter rows, which the case above covers";
  constexpr int64_t kSize = 400003;
  std::vector<double> given = Random(5).normals(kSize, 3);
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    const Tensor row = floats(given, {kSize}, dtype);
    const std::vector<int64_t> order = oracle::ranking(row.values());
    for (const int threads : {1, 3}) {
      context().set_num_threads(threads);
      Tensor values = empty({50}, dtype);
      Tensor indices = empty({50}, DType::kInt64);
      topk(context(), row, 50, values, indices);
      EXPECT_EQ(indices.integers(), std::vector(order.begin(), order.begin() + 50));
    }
    given[kSize - 2] = kNaN;
  }
}

TEST_P(Topk, KMustBeWithinTheAxis) {
  EXPECT_THAT(indices_of({1, 2}, 0), ElementsAre());
  EXPECT_THAT(message_of<ValueError>([&] {
                indices_of({1, 2}, 3);
              }),
              HasSubstr("k is 3, but axis 0 of input (2,) has 2 elements"));
  EXPECT_THROW(indices_of({1, 2}, -1), ValueError);
}

TEST_P(Topk, RandomLayoutsMatchASortAndScatterTheirGradient) {
  Random random(2);
  for (int trial = 0; trial < 120; ++trial) {
    int axis = 0;
    Dims shape = random_shape(random, axis);
    for (int i = 0; i < shape.size(); ++i) {
      if (i != axis) shape[i] = std::min<int64_t>(shape[i], 3);
    }
    std::vector<double> given = random_logits(random, element_count(shape));
    for (int64_t i = random.pick({0, 0, 0, 1, 9}); i > 0; --i) {
      given[random.below(std::ssize(given))] = random.pick({kNaN, kInf, kInf});
    }
    const Tensor x = floats(given, shape, random.pick_from(float_types()), random.placement(shape));
    Dims picked = shape;
    picked[axis] = std::min(shape[axis], random.pick<int64_t>({1, 2, 8, 50, 700}));
    Tensor values = empty(picked, x.dtype(), random.placement(picked));
    Tensor indices = empty(picked, DType::kInt64, random.placement(picked));
    context().set_num_threads(1 + trial % 3);
    topk(context(), x, picked[axis], values, indices, axis);
    Tensor grad = empty(shape, x.dtype(), random.placement(shape));
    topk_backward(context(), indices, values, grad, axis);

    const AxisRows rows(shape, axis);
    const AxisRows picks(picked, axis);
    const std::vector<double> stored = x.values();
    std::vector<int64_t> expected(values.size());
    std::vector<double> expected_values(values.size());
    std::vector<double> expected_grad(stored.size());
    for (int64_t row = 0; row < rows.count; ++row) {
      const std::vector<int64_t> order = oracle::ranking(rows.row(stored, row));
      for (int64_t place = 0; place < picks.size; ++place) {
        const int64_t from = rows.at(row, order[place]);
        expected[picks.at(row, place)] = order[place];
        expected_values[picks.at(row, place)] = expected_grad[from] = stored[from];
      }
    }
    ASSERT_EQ(indices.integers(), expected) << trial;
    ASSERT_TRUE(all_close(values.values(), expected_values, 0)) << trial;
    ASSERT_TRUE(all_close(grad.values(), expected_grad, 0)) << trial;
  }
}

TEST_P(Topk, BackwardTakesTheIndicesOfMaxAndGuardsThem) {
  Tensor grad = empty({2, 3});
  topk_backward(context(), ids({2, 0}, {2}), floats({5, 6}, {2}), grad);
  EXPECT_THAT(grad.values(), ElementsAre(0, 0, 5, 6, 0, 0));
  // A write through either would hit the guard on that side of the gradient.
  const auto message = [&](const std::vector<int64_t>& indices) {
    return message_of<IndexError>([&] {
      topk_backward(context(), ids(indices, {2}), floats({5, 6}, {2}), grad);
      context().check();
    });
  };
  EXPECT_THAT(message({2, 3}), HasSubstr("indices[1] is 3"));
  EXPECT_THAT(message({-1, 0}), HasSubstr("indices[0] is -1"));
}

}  // namespace
}  // namespace logitkit::test
