// A matrix of more than 2^31 elements. A row's bits do not depend on its batch, so the first row,
// the one across the mark and the last must give what they give as a matrix of their own.
#include <cmath>
#include <functional>

#include "large/huge_tensor.h"
#include "support/matmul.h"
#include "support/random.h"

namespace logitkit::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using Values = std::vector<double>;

constexpr int64_t kRows = 65540;
constexpr int64_t kWidth = 32771;
constexpr int64_t kTelling[] = {0, kMark / kWidth, kRows - 1};
constexpr int64_t kFew = std::size(kTelling);
static_assert(kTelling[2] * kWidth > kMark);
constexpr DType kHalf = DType::kBFloat16;
const CrossEntropyOptions kNone{.reduction = Reduction::kNone};

// Makes tensors with all kRows rows, or with only the telling ones.
class Rows {
 public:
  Rows(Device device, bool all) : device_(device), count_(all ? kRows : kFew) {}

  int64_t row(int64_t telling) const { return count_ == kRows ? kTelling[telling] : telling; }

  // A width of 0 stands for one number a row.
  HugeTensor zeros(int64_t width = 0, DType dtype = kHalf) const {
    return {device_, dtype, width == 0 ? Dims{count_} : Dims{count_, width}};
  }

  HugeTensor normals(int64_t width, uint64_t seed = 1) const {
    HugeTensor tensor = zeros(width);
    Random random(seed);
    for (int64_t i = 0; i < kFew; ++i) tensor.set(row(i) * width, random.normals(width, 3));
    return tensor;
  }

  // `others` is for every row that is not telling.
  HugeTensor ids(const Values& telling, double others = 0, int64_t width = 0) const {
    HugeTensor tensor = zeros(width, DType::kInt64);
    tensor.set(0, Values(count_, others));
    for (int64_t i = 0; i < kFew; ++i) tensor.set(row(i), {telling[i]});
    return tensor;
  }

  HugeTensor classes(int64_t width = 0) const { return ids({5, kWidth - 1, kWidth - 9}, 0, width); }

  // An output whose telling rows do not start as zeros.
  HugeTensor output() const { return normals(kWidth, 99); }

  void note(const HugeTensor& tensor, int64_t width = 1) {
    for (int64_t i = 0; i < kFew; ++i) {
      const Values row_values = tensor.values(row(i) * width, width);
      noted.insert(noted.end(), row_values.begin(), row_values.end());
    }
  }

  Values noted;

 private:
  Device device_;
  int64_t count_;
};

class ManyRows : public BackendTest {
 protected:
  static void expect_as_alone(const std::function<void(Rows&)>& run) {
    Rows all(device(), true);
    Rows few(device(), false);
    run(all);
    run(few);
    EXPECT_TRUE(all_close(all.noted, few.noted, 0));
  }

  static Tensor telling_ids(const Rows& rows) {
    return ids({rows.row(0), rows.row(1), rows.row(2)}, {kFew});
  }
};
LK_ON_EVERY_DEVICE(ManyRows, cross_entropy);

TEST_P(ManyRows, CrossEntropyAndItsGradient) {
  expect_as_alone([&](Rows& rows) {
    const HugeTensor loss = rows.zeros(0, DType::kFloat32);
    const HugeTensor grad = rows.output();
    cross_entropy_with_grad(context(), rows.normals(kWidth), rows.classes(), loss, grad, kNone);
    rows.note(loss);
    rows.note(grad, kWidth);
  });
}

TEST_P(ManyRows, TokenLogprobsWithEntropyAndTheirGradient) {
  expect_as_alone([&](Rows& rows) {
    const HugeTensor logits = rows.normals(kWidth);
    const HugeTensor logprobs = rows.zeros(0, DType::kFloat32);
    const HugeTensor entropy = rows.zeros(0, DType::kFloat32);
    const HugeTensor grad = rows.output();
    token_logprobs(context(), logits, rows.classes(), {logprobs, entropy});
    token_logprobs_backward(context(), logits, rows.classes(), {1.0, 0.5}, grad);
    rows.note(logprobs);
    rows.note(entropy);
    rows.note(grad, kWidth);
  });
}

TEST_P(ManyRows, SoftmaxAndAGradient) {
  expect_as_alone([&](Rows& rows) {
    const HugeTensor logits = rows.normals(kWidth);
    const HugeTensor out = rows.output();
    softmax(context(), logits, out);
    rows.note(out, kWidth);
    log_softmax_backward(context(), logits, logits, out);
    rows.note(out, kWidth);
  });
}

TEST_P(ManyRows, MaxTopkAndTheirGradient) {
  expect_as_alone([&](Rows& rows) {
    const HugeTensor logits = rows.normals(kWidth);
    const HugeTensor values = rows.zeros(4);
    const HugeTensor indices = rows.zeros(4, DType::kInt64);
    const HugeTensor largest = rows.zeros();
    const HugeTensor place = rows.zeros(0, DType::kInt64);
    const HugeTensor grad = rows.output();
    max(context(), logits, largest, place, 1);
    topk(context(), logits, 4, values, indices);
    topk_backward(context(), indices, values, grad);
    rows.note(largest);
    rows.note(place);
    rows.note(indices, 4);
    rows.note(grad, kWidth);
  });
}

TEST_P(ManyRows, SampledTokensAndProbabilities) {
  expect_as_alone([&](Rows& rows) {
    const HugeTensor logits = rows.normals(kWidth);
    const HugeTensor seeds = rows.ids({1, 2, 3});
    const HugeTensor temperatures = rows.ids({1, 2, 1});
    const HugeTensor tokens = rows.zeros(0, DType::kInt64);
    const HugeTensor logprobs = rows.zeros(0, DType::kFloat32);
    const HugeTensor probs = rows.zeros(kWidth, DType::kFloat32);
    const SampleOptions options{
        .seed = ConstView(seeds), .step = 0, .temperature = ConstView(temperatures), .top_p = 0.9};
    sample_with_logprobs(context(), logits, {.tokens = tokens, .logprobs = logprobs}, options);
    sampling_probs(context(), logits, probs, options);
    rows.note(tokens);
    rows.note(logprobs);
    rows.note(probs, kWidth);
  });
}

TEST_P(ManyRows, TheFusedHeadReadsHiddenStatesAndWritesTheirGradient) {
  const Tensor weight = floats(Random(2).normals(4 * kWidth, 0.01), {4, kWidth}, kHalf);
  PlainMatmul matmul;
  expect_as_alone([&](Rows& rows) {
    const HugeTensor loss = rows.zeros(0, DType::kFloat32);
    const HugeTensor grad = rows.output();
    linear_cross_entropy_with_grad(context(), rows.normals(kWidth), weight,
                                   rows.ids({1, 3, 2}, -100), loss, {.input = grad}, kNone,
                                   {.matmul = &matmul});
    rows.note(loss);
    rows.note(grad, kWidth);
  });
}

TEST_P(ManyRows, TheFusedHeadMultipliesByAWeightOfThatSize) {
  if (!has_builtin_matmul(device().type)) GTEST_SKIP() << "a plain matmul would take minutes";
  const HugeTensor weight = Rows(device(), true).zeros(kWidth);
  weight.set(kRows * kWidth - 1, {12});
  Values hidden(kWidth);
  hidden.back() = 1;
  Tensor loss = empty({});
  linear_cross_entropy(context(), floats(hidden, {1, kWidth}, kHalf), weight, ids({kRows - 1}, {1}),
                       loss);
  EXPECT_TRUE(all_close(loss.values(), {std::log(kRows - 1 + std::exp(12)) - 12}));
}

TEST_P(ManyRows, LookupsInATableOfThatSizeAndTheirGradients) {
  const Tensor upstream = floats(Random(2).normals(kFew * kWidth, 1), {kFew, kWidth}, kHalf);
  expect_as_alone([&](Rows& rows) {
    const HugeTensor table = rows.normals(kWidth);
    rows.note(table, kWidth);
    Tensor found = empty({kFew, kWidth}, kHalf);
    embedding(context(), telling_ids(rows), table, found);
    EXPECT_EQ(found.values(), rows.noted);

    const HugeTensor picks = rows.zeros(1);
    gather(context(), table, 1, rows.classes(1), picks);
    rows.note(picks);

    const HugeTensor grad = rows.output();
    embedding_backward(context(), telling_ids(rows), upstream, grad);
    rows.note(grad, kWidth);
    gather_backward(context(), 1, rows.classes(1), picks, grad);
    rows.note(grad, kWidth);
  });
}

TEST_P(ManyRows, ALookupWithAResultOfThatSizeAndItsGradient) {
  const Tensor table = floats(Random(2).normals(4 * kWidth, 1), {4, kWidth}, kHalf);
  expect_as_alone([&](Rows& rows) {
    const HugeTensor out = rows.output();
    index_select(context(), table, 0, rows.ids({3, 1, 2}), out);
    rows.note(out, kWidth);
    Tensor grad = empty({4, kWidth}, kHalf);
    embedding_backward(context(), rows.ids({3, 1, 2}), out, grad, {.padding_idx = 0});
    Values expected = table.values();
    std::fill_n(expected.begin(), kWidth, 0);
    EXPECT_EQ(grad.values(), expected);
  });
}

TEST_P(ManyRows, AStridedAxisIsWalkedToItsEnd) {
  const HugeTensor logits = Rows(device(), true).zeros(kWidth);
  const HugeTensor target(device(), DType::kInt64, {kWidth});
  logits.set((kRows - 1) * kWidth, Values(kWidth, 12));
  const double log_sum = std::log(kRows - 1 + std::exp(12));

  Tensor places = empty({kWidth}, DType::kInt64);
  argmax(context(), logits, places, 0);
  EXPECT_THAT(places.integers(), Each(kRows - 1));
  Tensor sums = empty({kWidth}, kHalf);
  logsumexp(context(), logits, sums, 0);
  EXPECT_THAT(sums.values(), Each(rounded(log_sum, kHalf)));
  Tensor loss = empty({kWidth});
  cross_entropy_with_grad(context(), logits, target, loss, logits,
                          {.dim = 0, .reduction = Reduction::kNone});
  EXPECT_TRUE(all_close(loss.values(), Values(kWidth, log_sum)));
  EXPECT_THAT(
      logits.values_at({kMark, kRows * kWidth - 1}),
      ElementsAre(rounded(std::exp(-log_sum), kHalf), rounded(std::exp(12 - log_sum), kHalf)));
}

}  // namespace
}  // namespace logitkit::test
