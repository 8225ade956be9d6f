// The rules of sampling, one at a time.
#include "logitkit/sample.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "core/layout.h"
#include "support/backend.h"
#include "support/random.h"
#if LOGITKIT_WITH_CUDA
#include "support/graph.h"
#endif

namespace logitkit::test {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::vector<double> logs_of(std::vector<double> values) {
  for (double& value : values) value = std::log(value);
  return values;
}

std::vector<double> softmax_of(std::vector<double> logits) {
  double total = 0;
  for (double& logit : logits) total += logit = std::exp(logit);
  for (double& logit : logits) logit /= total;
  return logits;
}

class Sample : public BackendTest {
 protected:
  static Dims rows_of(const Tensor& logits) {
    return without_axis(logits.shape(), logits.shape().size() - 1);
  }

  std::vector<int64_t> tokens(const Tensor& logits, const SampleOptions& options = {}) {
    Tensor out = empty(rows_of(logits), DType::kInt64);
    sample(context(), logits, out, options);
    return out.integers();
  }

  std::vector<double> probs(const std::vector<double>& row, const SampleOptions& options = {}) {
    Tensor out = empty({std::ssize(row)});
    sampling_probs(context(), floats(row, out.shape()), out, options);
    return out.values();
  }

  std::vector<int64_t> kept(const std::vector<double>& row, const SampleOptions& options) {
    const std::vector<double> shares = probs(row, options);
    std::vector<int64_t> result;
    for (int64_t i = 0; i < std::ssize(shares); ++i) {
      if (shares[i] > 0) result.push_back(i);
    }
    return result;
  }

  std::string refusal(const Tensor& logits, const SampleOptions& options = {}) {
    return message_of<ValueError>([&] { tokens(logits, options); });
  }
};
LK_ON_EVERY_BACKEND(Sample, sample);

TEST_P(Sample, NaNIsRefusedAtAnyTemperature) {
  const Tensor x = floats({1, 0, 2, .5, 0, kNaN, 5, -kNaN, kNaN, 0, 0, 0}, {3, 4});
  for (const double temperature : {0.0, 1.0}) {
    const auto error = error_of<ValueError>([&] { tokens(x, {.temperature = temperature}); });
    EXPECT_STREQ(error.what(),
                 "sample: logits[1, 1] is NaN: row 1 has 2 NaN among 4 logits, the first at column "
                 "1. Look for an overflow or a bad weight in the model.");
    EXPECT_THAT(error.facts().position, ElementsAre(1, 1));
  }
  EXPECT_THAT(refusal(floats({0, kInf, kInf}, {3})), HasSubstr("logits[1] is +inf: the row has 2"));
  EXPECT_THAT(refusal(floats({0, 0, -kInf, -kInf}, {2, 1, 2})),
              HasSubstr("in row [1, 0] of logits every token is -inf"));
  EXPECT_THAT(tokens(floats({0, -kInf}, {2})), ElementsAre(0));
}

TEST_P(Sample, NaNIsFoundWhereverItStands) {
  constexpr int64_t kSize = 333;
  std::vector<double> values(kSize * kSize, -kInf);
  for (int64_t i = 0; i < kSize; ++i) values[i * kSize + i] = kNaN;
  for (const DType dtype : float_types()) {
    Tensor out = empty({kSize}, DType::kInt64);
    Tensor status = empty({kSize}, DType::kInt32);
    sample_with_logprobs(context(), floats(values, {kSize, kSize}, dtype), {out, status.output()},
                         {.on_invalid = OnInvalid::kFlag});
    EXPECT_THAT(status.integers(), Each(static_cast<int64_t>(SampleStatus::kNaN)));
  }
}

TEST_P(Sample, FlaggedRowsGetAStatusAndTheOthersAToken) {
  const Tensor x = floats({0, 9, 9, kNaN, kInf, 0, 0, 1, 0, 1, -kInf, 1, 9, 0}, {7, 2});
  const Tensor temperature = floats({0, 0, 0, -1, 0, 0, 0}, {7});
  const Tensor prompt = ids({-1, -1, -1, -1, -2, -1, 2}, {7, 1});
  const Tensor allowed = ids({3, 1, 3, 3, 3, 1, 3}, {7, 1}, DType::kInt32);
  Tensor out = empty({7}, DType::kInt64);
  Tensor status = empty({7}, DType::kInt32);
  Tensor logprobs = empty({7});
  Tensor top_ids = empty({7, 1}, DType::kInt64);
  Tensor top_logprobs = empty({7, 1});
  sample_with_logprobs(
      context(), x,
      {out, status.output(), logprobs.output(), top_ids.output(), top_logprobs.output()},
      {.on_invalid = OnInvalid::kFlag,
       .temperature = temperature.input(),
       .allowed = allowed.input(),
       .prompt_ids = prompt.input()});
  EXPECT_NO_THROW(context().check());
  EXPECT_THAT(out.integers(), ElementsAre(1, -1, -1, -1, -1, -1, 0));
  EXPECT_THAT(status.integers(), ElementsAre(0, 1, 2, 3, 4, 5, 0));
  EXPECT_EQ(top_ids.integers(), out.integers());
  const double best = -std::log1p(std::exp(-9.0));
  EXPECT_TRUE(all_close(logprobs.values(), {best, kNaN, kNaN, kNaN, kNaN, kNaN, best}));
  EXPECT_TRUE(all_close(top_logprobs.values(), logprobs.values()));
}

TEST_P(Sample, ALoneRowIsFlaggedForABadSettingLikeARowOfABatch) {
  const Tensor x = floats({1, 2}, {2});
  const Tensor temperature = floats({-1}, {});
  EXPECT_THAT(tokens(x, {.on_invalid = OnInvalid::kFlag, .temperature = temperature.input()}),
              ElementsAre(-1));

  Tensor token = empty({}, DType::kInt64);
  Tensor status = empty({}, DType::kInt32);
  const SampleRequest requests[] = {{.top_p = 2}};
  sample_requests(context(), x, requests, {token, status}, OnInvalid::kFlag);
  EXPECT_THAT(status.integers(), ElementsAre(static_cast<int64_t>(SampleStatus::kBadSetting)));
}

TEST_P(Sample, ATokenMayNotOverwriteItsOwnStep) {
  Tensor step = ids({3}, {});
  const auto call = [&] {
    sample(context(), floats({1, 2}, {2}), step, {.seed = 1, .step = step.input()});
  };
  EXPECT_THAT(message_of<ValueError>(call), HasSubstr("sample: tokens overlaps step"));
}

TEST_P(Sample, DeferredChecksThrowLater) {
  context().set_deferred_checks(true);
  EXPECT_THAT(tokens(floats({0, 1, kNaN, 0}, {2, 2}), {.temperature = 0}), ElementsAre(1, -1));
  EXPECT_THAT(message_of<ValueError>([&] { context().check(); }), HasSubstr("logits[1, 0] is NaN"));
}

TEST_P(Sample, ATinyTemperatureIsGreedyAndNothingOverflows) {
  const std::vector<double> row = {-3e38, 1, 3e38, 2.9e38};
  for (const double temperature : {0.0, 1e-30, 1e-44, 1e-300}) {
    EXPECT_THAT(probs(row, {.temperature = temperature}), ElementsAre(0, 0, 1, 0));
  }
  EXPECT_THAT(probs({2, 2, 1}, {.temperature = 0}), ElementsAre(1, 0, 0));
  EXPECT_THAT(probs({5, -kInf, 1}, {.temperature = 1e300}), ElementsAre(.5, 0, .5));
}

TEST_P(Sample, SettingsOutsideTheirRangeAreNamed) {
  const Tensor x = floats({0, 1, 2, 3}, {2, 2});
  EXPECT_THAT(refusal(x, {.temperature = -1}), HasSubstr("temperature is -1"));
  EXPECT_THAT(refusal(x, {.temperature = kNaN}), HasSubstr("temperature is nan"));
  EXPECT_THAT(refusal(x, {.top_k = -2}), HasSubstr("top_k is -2"));
  EXPECT_THAT(refusal(x, {.top_p = 0}), HasSubstr("top_p is 0, but must be in (0, 1]"));
  EXPECT_THAT(refusal(x, {.top_p = 1.5}), HasSubstr("top_p is 1.5"));
  EXPECT_THAT(refusal(x, {.min_p = -.5}), HasSubstr("min_p is -0.5, but must be in [0, 1]"));
  EXPECT_THAT(refusal(x, {.repetition_penalty = 0}), HasSubstr("repetition_penalty is 0"));
  EXPECT_THAT(refusal(x, {.presence_penalty = kInf}), HasSubstr("presence_penalty is inf"));
  EXPECT_THAT(refusal(x, {.seed = 1}), HasSubstr("a seed needs a step"));
  EXPECT_THAT(refusal(x, {.min_p = floats({0, 2}, {2}).input()}), HasSubstr("min_p[1] is 2"));
  EXPECT_THAT(refusal(x, {.top_p = floats({1, 1, 1}, {3}).input()}), HasSubstr("one for each row"));
  EXPECT_THAT(refusal(x, {.bias_ids = ids({0, 1}, {2}).input(),
                          .bias_values = floats({0, kNaN}, {2}).input()}),
              HasSubstr("logit_bias[1] is nan"));
  EXPECT_THAT(refusal(floats({}, {2, 0})), HasSubstr("from 1 to 16777215 tokens"));
  EXPECT_THROW(tokens(x, {.top_k = floats({1, 1}, {2}).input()}), TypeError);
  EXPECT_THROW(tokens(x, {.allowed = ids({1, 1}, {2}, DType::kUInt8).input()}), TypeError);
  EXPECT_THAT(tokens(floats({}, {0, 3})), ElementsAre());
}

TEST_P(Sample, IdsOfListsAreChecked) {
  const Tensor x = floats({0, 1, 2, 3}, {2, 2});
  const auto message = [&](const SampleOptions& options) {
    return message_of<IndexError>([&] { tokens(x, options); });
  };
  EXPECT_THAT(message({.output_ids = ids({0, -1, 1, 1, 2, -5}, {2, 3}).input()}),
              HasSubstr("output_ids[1, 1] is 2, outside the vocabulary [0, 2)"));
  EXPECT_THAT(message({.prompt_ids = ids({0, -100}, {2}).input()}),
              HasSubstr("prompt_ids[1] is -100"));
  EXPECT_THAT(message({.prompt_ids = ids({-1}, {1}, DType::kUInt64).input()}),
              HasSubstr("-1 cast to unsigned"));
  EXPECT_THAT(message({.bias_ids = ids({7}, {1}).input(), .bias_values = floats({0}, {1}).input()}),
              HasSubstr("logit_bias[0] is 7"));
}

TEST_P(Sample, APromptIdPastTheWidthIsSkipped) {
  const Tensor prompt = ids({3, 0, 4, int64_t{1} << 32 | 1, INT64_MAX, -1}, {6});
  EXPECT_TRUE(all_close(probs({4, 2, 1}, {.prompt_ids = prompt.input(), .repetition_penalty = 2}),
                        softmax_of({2, 2, 1})));
  const Tensor x = floats({0, 1}, {2});
  EXPECT_THAT(message_of<IndexError>([&] {
                tokens(x, {.prompt_ids = ids({9, -2}, {2}).input()});
              }),
              HasSubstr("prompt_ids[1] is -2"));
}

TEST_P(Sample, TopPKeepsTheShortestPrefixThatReachesIt) {
  const std::vector<double> row = logs_of({.5, .25, .125, .125});
  EXPECT_THAT(kept(row, {.top_p = .4}), ElementsAre(0));
  EXPECT_THAT(kept(row, {.top_p = .7}), ElementsAre(0, 1));
  EXPECT_THAT(kept(row, {.top_p = 1e-9}), ElementsAre(0));
  EXPECT_THAT(kept(row, {.top_p = .75}), ElementsAre(0, 1));
  EXPECT_THAT(kept(row, {.top_p = .8}), ElementsAre(0, 1, 2));
  EXPECT_THAT(kept(std::vector<double>(10), {.top_p = .3}), ElementsAre(0, 1, 2));
  EXPECT_THAT(kept(row, {.min_p = .5}), ElementsAre(0, 1));
  EXPECT_THAT(kept(row, {.min_p = 1}), ElementsAre(0));
}

TEST_P(Sample, TopKKeepsExactlyK) {
  for (const int64_t no_limit : {0, -1, 4, 99}) {
    EXPECT_THAT(kept({1, 2, 2, 2}, {.top_k = no_limit}), ElementsAre(0, 1, 2, 3));
  }
  EXPECT_THAT(kept({1, 2, 2, 2}, {.top_k = 2}), ElementsAre(1, 2));
  EXPECT_THAT(kept({-kInf, 2, -kInf, -kInf}, {.top_k = 3}), ElementsAre(1));
  EXPECT_THAT(kept(std::vector<double>(5000), {.top_k = 4, .top_p = .9}), ElementsAre(0, 1, 2, 3));
}

TEST_P(Sample, FiltersApplyInTheirOrder) {
  // top_p sees what top_k left, renormalised; min_p comes after top_p; temperature before all
  // three.
  const std::vector<double> row = logs_of({.4, .3, .2, .1});
  EXPECT_THAT(kept(row, {.top_k = 2, .top_p = .55}), ElementsAre(0));
  EXPECT_THAT(kept(row, {.top_p = .55, .min_p = .7}), ElementsAre(0, 1));
  EXPECT_THAT(kept(row, {.temperature = .25, .top_p = .55}), ElementsAre(0));
  // No bias lifts a ban, and the penalty sees the biased logit.
  EXPECT_TRUE(all_close(probs({0, -1, 0}, {.bias_ids = ids({0, 1}, {2}).input(),
                                           .bias_values = floats({50, 3}, {2}).input(),
                                           .allowed = ids({6}, {1}, DType::kInt32).input(),
                                           .prompt_ids = ids({1}, {1}).input(),
                                           .repetition_penalty = 2}),
                        softmax_of({-kInf, 1, 0})));
}

TEST_P(Sample, RepetitionCountsOnceAndTheOtherPenaltiesOnlyTheOutput) {
  EXPECT_TRUE(all_close(probs({4, -1, 2, 1}, {.prompt_ids = ids({0, 0, 1, -1}, {4}).input(),
                                              .output_ids = ids({2, 1, 2, 2}, {4}).input(),
                                              .repetition_penalty = 2,
                                              .presence_penalty = .5,
                                              .frequency_penalty = .25}),
                        softmax_of({2, -2.75, -.25, 1})));
}

TEST_P(Sample, TokensPastTheEndOfAMaskAreBanned) {
  const std::vector<double> row(70);
  EXPECT_THAT(kept(row, {.allowed = ids({0x80000002, 1}, {2}, DType::kInt32).input()}),
              ElementsAre(1, 31, 32));
  Tensor mask = empty({3}, DType::kBool);
  mask.set_bytes({1, 0, 1});
  EXPECT_THAT(kept(row, {.allowed = mask.input()}), ElementsAre(0, 2));
}

TEST_P(Sample, LogProbabilitiesIgnoreTheFilters) {
  Tensor out = empty({}, DType::kInt64);
  Tensor logprob = empty({});
  Tensor top_ids = empty({2}, DType::kInt64);
  Tensor top_logprobs = empty({2});
  sample_with_logprobs(context(), floats(logs_of({.2, .5, .3}), {3}),
                       {out, {}, logprob.output(), top_ids.output(), top_logprobs.output()},
                       {.temperature = .1, .allowed = ids({1}, {1}, DType::kInt32).input()});
  EXPECT_THAT(out.integers(), ElementsAre(0));
  EXPECT_TRUE(all_close(logprob.values(), logs_of({.2})));
  EXPECT_THAT(top_ids.integers(), ElementsAre(1, 2));
  EXPECT_TRUE(all_close(top_logprobs.values(), logs_of({.5, .3})));
}

TEST_P(Sample, ALongLightTailKeepsItsProbability) {
  std::vector<double> row(262145, -20.5);
  row[0] = 0;
  const std::vector<double> shares = probs(row);
  // Each weight is rounded by at most half of 2^-40.
  EXPECT_NEAR(std::accumulate(shares.begin() + 1, shares.end(), 0.0), 3.2761e-4, 262144 * 0x1p-41);
}

TEST_P(Sample, RowsDrawIndependentlyAndNoSeedMeansFreshEntropy) {
  const Tensor x = floats(std::vector<double>(16 * 1000), {16, 1000});
  const std::vector<int64_t> drawn = tokens(x, {.seed = 1, .step = 0});
  EXPECT_GT(std::set(drawn.begin(), drawn.end()).size(), 12);
  EXPECT_EQ(tokens(x, {.seed = 1, .step = 0}), drawn);
  EXPECT_NE(tokens(x, {.seed = 1 + (uint64_t{1} << 63), .step = 0}), drawn);
  EXPECT_NE(tokens(x), tokens(x));
  const Tensor seeds = ids(std::vector<int64_t>(16, 1), {16});
  EXPECT_THAT(tokens(x, {.seed = seeds.input(), .step = 0}), Each(drawn[0]));
}

TEST_P(Sample, ASamplerCountsItsStepsAndNamesThem) {
  const Tensor x = floats(Random(5).normals(400, 1), {4, 100});
  Sampler sampler({.seed = 9, .top_k = 50});
  Tensor out = empty({4}, DType::kInt64);
  for (uint64_t step = 0; step < 3; ++step) {
    sampler.sample(context(), x, out);
    EXPECT_EQ(out.integers(), tokens(x, {.seed = 9, .step = step, .top_k = 50}));
  }
  EXPECT_THAT(message_of<ValueError>([&] {
                sampler.sample(context(), floats({0, 0, kNaN, 0}, {4, 1}), out);
              }),
              AllOf(HasSubstr("NaN"), HasSubstr("step 3")));
  EXPECT_EQ(sampler.step(), 3);
}

TEST_P(Sample, RequestsAreCheckedAndStepByTheirOutput) {
  const Tensor x = floats(std::vector<double>(1000), {1, 1000});
  Tensor out = empty({1}, DType::kInt64);
  const int64_t output[] = {5, 6};
  std::vector<SampleRequest> requests = {{.seed = 3, .output_ids = output}};
  sample_requests(context(), x, requests, {out});
  EXPECT_EQ(out.integers(), tokens(x, {.seed = 3, .step = 2}));
  requests[0].output_ids.reset();
  EXPECT_THAT(message_of<ValueError>([&] { sample_requests(context(), x, requests, {out}); }),
              HasSubstr("requests[0] has a seed but no step"));
  EXPECT_THAT(message_of<ValueError>([&] { sample_requests(context(), x, {}, {out}); }),
              HasSubstr("there are 0 requests, but logits has 1 rows"));
}

#if LOGITKIT_WITH_CUDA
TEST_P(Sample, AGraphReadsItsStepAtEachReplay) {
  if (!on_cuda()) GTEST_SKIP() << "only CUDA has graphs";
  const Tensor x = floats(std::vector<double>(2000), {2, 1000});
  Tensor step = ids({0}, {});
  Tensor out = empty({2}, DType::kInt64);
  const Graph graph(context(), [&] {
    EXPECT_THROW(sample(context(), x, out), ValueError);
    sample(context(), x, out, {.seed = 1, .step = step.input()});
  });
  for (const int64_t next : {4, 5}) {
    step.set_integers({next});
    graph.replay();
    const std::vector<int64_t> replayed = out.integers();
    EXPECT_EQ(replayed, tokens(x, {.seed = 1, .step = next}));
  }
}
#endif

}  // namespace
}  // namespace logitkit::test
