// One axis of more than 2^31 elements: zeros, but for two values past the mark.
#include <cmath>

#include "large/huge_tensor.h"

namespace logitkit::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Values = std::vector<double>;

constexpr int64_t kSize = kMark + 5003;
constexpr int64_t kPeak = kSize - 7;
constexpr int64_t kDip = kMark + 1;
constexpr double kPeakValue = 21;  // About as likely as all the zeros together.
constexpr double kDipValue = -3;
constexpr DType kHalf = DType::kBFloat16;
const double kLogSum = std::log(kSize - 2 + std::exp(kPeakValue) + std::exp(kDipValue));

const std::vector<int64_t> kPlaces = {0, kMark - 1, kMark, kDip, kPeak, kSize - 1};

// At each of kPlaces, rounded.
template <class Function>
Values of_each_logit(const Function& function) {
  Values values = {0, 0, 0, kDipValue, kPeakValue, 0};
  for (double& value : values) value = rounded(function(value), kHalf);
  return values;
}

double probability(double logit) { return std::exp(logit - kLogSum); }

class LongAxis : public BackendTest {
 protected:
  static HugeTensor zeros(DType dtype = kHalf) { return {device(), dtype, {kSize}}; }

  static HugeTensor logits() {
    HugeTensor row = zeros();
    row.set(kPeak, {kPeakValue});
    row.set(kDip, {kDipValue});
    return row;
  }

  // An output that does not start as zeros where it is checked.
  static HugeTensor output() {
    HugeTensor row = zeros();
    for (const int64_t place : kPlaces) row.set(place, {kNaN});
    return row;
  }
};
LK_ON_EVERY_DEVICE(LongAxis, cross_entropy);

TEST_P(LongAxis, CrossEntropyTakesAClassPastTheMark) {
  Tensor loss = empty({});
  const HugeTensor grad = output();
  cross_entropy_with_grad(context(), logits(), ids({kDip}, {}), loss, grad);
  EXPECT_TRUE(all_close(loss.values(), {kLogSum - kDipValue}));
  EXPECT_EQ(grad.values_at(kPlaces),
            of_each_logit([](double x) { return probability(x) - (x == kDipValue ? 1 : 0); }));
}

TEST_P(LongAxis, CrossEntropyCountsMorePositionsThanThat) {
  const HugeTensor target = zeros(DType::kInt8);
  const HugeTensor columns(device(), kHalf, {2, kSize});
  target.fill_bytes(static_cast<uint8_t>(-100));
  target.set(3, {0});
  target.set(kPeak, {1});
  columns.set(kSize + kPeak, {2});
  const HugeTensor loss = output();
  cross_entropy(context(), columns, target, loss, {.dim = 0, .reduction = Reduction::kNone});
  EXPECT_THAT(
      loss.values_at({3, kDip, kPeak}),
      ElementsAre(rounded(std::log(2), kHalf), 0, rounded(std::log1p(std::exp(-2)), kHalf)));
}

TEST_P(LongAxis, TokenLogprobsAndEntropyCoverTheWholeRow) {
  Tensor logprob = empty({});
  Tensor entropy = empty({});
  token_logprobs(context(), logits(), ids({kPeak}, {}), {logprob, entropy});
  const double mean = kPeakValue * probability(kPeakValue) + kDipValue * probability(kDipValue);
  EXPECT_TRUE(all_close(logprob.values(), {kPeakValue - kLogSum}));
  EXPECT_TRUE(all_close(entropy.values(), {kLogSum - mean}));
}

TEST_P(LongAxis, SoftmaxCoversTheWholeRow) {
  const HugeTensor out = output();
  softmax(context(), logits(), out);
  EXPECT_EQ(out.values_at(kPlaces), of_each_logit(probability));
}

TEST_P(LongAxis, SearchesReturnIndicesPastTheMark) {
  const HugeTensor row = logits();
  Tensor index = empty({}, DType::kInt64);
  argmax(context(), row, index, 0);
  EXPECT_THAT(index.integers(), ElementsAre(kPeak));
  argmin(context(), row, index);
  EXPECT_THAT(index.integers(), ElementsAre(kDip));

  row.set(kMark, {5});
  Tensor values = empty({3}, kHalf);
  Tensor indices = empty({3}, DType::kInt64);
  topk(context(), row, 3, values, indices);
  EXPECT_THAT(values.values(), ElementsAre(kPeakValue, 5, 0));
  EXPECT_THAT(indices.integers(), ElementsAre(kPeak, kMark, 0));
}

TEST_P(LongAxis, CountsPassTheMark) {
  const HugeTensor row = zeros();
  row.fill_bytes(0xFF);
  row.set(kPeak, {1});
  Tensor count = empty({}, DType::kInt64);
  count_nan(context(), row, count);
  EXPECT_THAT(count.integers(), ElementsAre(kSize - 1));
}

TEST_P(LongAxis, CompareFindsTheWorstElement) {
  const Comparison found = compare(context(), logits(), zeros());
  EXPECT_EQ(found.count, kSize);
  EXPECT_EQ(found.mismatch_count, 2);
  EXPECT_EQ(found.max_abs, kPeakValue);
  EXPECT_TRUE(found.worst_index == Dims{kPeak});
}

TEST_P(LongAxis, SamplingRefusesSuchAVocabulary) {
  Tensor token = empty({}, DType::kInt64);
  EXPECT_THAT(message_of<ValueError>([&] { sample(context(), logits(), token); }),
              HasSubstr("sample: logits has shape (2147488651,), but its last axis must hold"));
}

TEST_P(LongAxis, IdsPastTheMarkAreLookedUpAndGetTheirGradients) {
  Tensor found = empty({3}, kHalf);
  const Tensor key = ids({kPeak, kDip - kSize, kPeak}, {3});
  index(context(), logits(), key, found);
  EXPECT_THAT(found.values(), ElementsAre(kPeakValue, kDipValue, kPeakValue));
  const HugeTensor grad = output();
  index_backward(context(), key, found, grad);
  EXPECT_THAT(grad.values_at(kPlaces), ElementsAre(0, 0, 0, kDipValue, 2 * kPeakValue, 0));
}

TEST_P(LongAxis, SoManyIdsAreLookedUpAndABadOneIsNamed) {
  const HugeTensor many = zeros(DType::kInt8);
  many.set(kPeak, {1});
  const HugeTensor out = zeros();
  gather(context(), floats({4, 9}, {2}, kHalf), 0, many, out);
  EXPECT_THAT(out.values_at(kPlaces), ElementsAre(4, 4, 4, 4, 9, 4));
  EXPECT_THAT(message_of<IndexError>([&] { check_indices(context(), many, 1); }),
              HasSubstr("ids[2147488644] is 1, outside"));
}

TEST_P(LongAxis, AMaskSelectsThatManyElements) {
  const HugeTensor mask = zeros(DType::kBool);
  mask.fill_bytes(1);
  mask.set(0, {0});
  const HugeTensor row = logits();
  const HugeTensor list(device(), kHalf, {kSize - 1});
  EXPECT_EQ(masked_select(context(), row, mask, list), kSize - 1);
  EXPECT_THAT(list.values_at({kDip - 1, kDip, kPeak - 1}), ElementsAre(kDipValue, 0, kPeakValue));
}

TEST_P(LongAxis, AMaskPlacesAGradientPastTheMark) {
  const HugeTensor mask = zeros(DType::kBool);
  for (const int64_t place : {kMark - 1, kDip, kPeak}) mask.set(place, {1});
  const HugeTensor grad = output();
  masked_select_backward(context(), mask, floats({1, 2, 3}, {3}, kHalf), grad);
  EXPECT_THAT(grad.values_at(kPlaces), ElementsAre(0, 1, 0, 2, 3, 0));
}

}  // namespace
}  // namespace logitkit::test
