// Which token is drawn: by the specification, in every release, and at the right rates.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "logitkit/sample.h"
#include "oracle/sample.h"
#include "support/backend.h"
#include "support/rows.h"

namespace logitkit::test {
namespace {

using ::testing::ElementsAre;

// A request, and the lists that it points to.
struct RandomRequest {
  RandomRequest(Random& random, int64_t size, bool with_lists) {
    request = {.seed = random.bits(),
               .step = random.chance(.5) ? random.below(100) : random.bits(),
               .temperature = random.pick({1.0, 1.0, .7, .05, 4.0, 0.0}),
               .top_k = random.pick<int64_t>({0, 0, 0, 1, 2, 7, 50, 1500}),
               .top_p = random.pick({1.0, 1.0, .9, .999, random.uniform() + 1e-9}),
               .min_p = random.pick({0.0, 0.0, .05, 1e-7})};
    if (!with_lists) return;
    // From few ids, so that the lists repeat them and each other.
    const int64_t range = std::min<int64_t>(size, random.pick({20, 1 << 30}));
    prompt = random.integers(random.below(60), range);
    prompt.insert(prompt.end(), {size, size + 1000});  // Ids without a logit.
    output = random.integers(random.below(60), range);
    for (const int64_t id : random.integers(random.below(8), range)) {
      bias.push_back({id, random.pick({-INFINITY, 5.0F, -1.5F, 12.25F})});
    }
    for (int64_t word = size / 32 + random.below(3); word > 0; --word) {
      allowed.push_back(static_cast<int32_t>(random.bits()));
    }
    request.logit_bias = bias;
    if (random.chance(.4)) request.allowed = allowed;
    request.prompt_ids = prompt;
    request.output_ids = output;
    request.repetition_penalty = random.pick({1.0, 1.3, .8});
    request.presence_penalty = random.pick({0.0, .6, -.3});
    request.frequency_penalty = random.pick({0.0, .15});
  }

  SampleRequest request;
  std::vector<TokenBias> bias;
  std::vector<int32_t> allowed;
  std::vector<int64_t> prompt;
  std::vector<int64_t> output;
};

class Draw : public BackendTest {
 protected:
  // Rows that are all `row`, under one seed.
  std::vector<int64_t> tokens(const std::vector<double>& row, int64_t rows,
                              const SampleOptions& options) {
    const Tensor logits = floats(row, {std::ssize(row)});
    ConstView repeated = logits;
    repeated.shape = {rows, std::ssize(row)};
    repeated.strides = {0, 1};
    Tensor out = empty({rows}, DType::kInt64);
    sample(context(), repeated, out, options);
    return out.integers();
  }
};
LK_ON_EVERY_BACKEND(Draw, sample);

TEST(Philox, TheOracleGivesThePublishedAnswers) {
  EXPECT_THAT(oracle::philox({}, {}), ElementsAre(0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8));
  EXPECT_THAT(oracle::philox({~0U, ~0U, ~0U, ~0U}, {~0U, ~0U}),
              ElementsAre(0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd));
}

// These tokens are a promise to users. No change may alter them.
TEST_P(Draw, PinnedSeedsGiveTheirTokens) {
  std::vector<double> row(128256);
  for (size_t i = 0; i < row.size(); ++i) row[i] = static_cast<double>(i * 7919 % 4093) / 256 - 8;
  const Tensor history = ids({1535, 3070, 1535, 77}, {4});
  EXPECT_THAT(tokens(row, 3, {.seed = 0, .step = 0}), ElementsAre(112888, 120461, 91441));
  EXPECT_THAT(tokens(row, 3, {.seed = 42, .step = 7, .temperature = .7, .top_k = 50, .top_p = .9}),
              ElementsAre(38232, 30046, 125534));
  EXPECT_THAT(tokens(row, 3, {.seed = ~uint64_t{0}, .step = uint64_t{1} << 40, .top_p = .9}),
              ElementsAre(115984, 3419, 70885));
  EXPECT_THAT(tokens(row, 3,
                     {.seed = 5,
                      .step = 1,
                      .temperature = 1.5,
                      .min_p = .05,
                      .output_ids = history.input(),
                      .repetition_penalty = 1.3,
                      .frequency_penalty = -.9}),
              ElementsAre(19991, 120368, 39658));
}

TEST_P(Draw, ThousandsOfSeededRowsFollowTheSpecification) {
  Random random(6);
  for (int trial = 0; trial < 120; ++trial) {
    const int64_t size = trial % 13 == 0
                             ? random.pick({17001, 50257, 70001})
                             : random.pick({1, 2, 9, 33, 100, 257, 600, 1000, 2100, 4999});
    const Dims shape = {size > 2000 ? 6 : 24, size};
    const bool with_lists = random.chance(.4);
    std::vector<double> given;
    std::vector<RandomRequest> owners;
    owners.reserve(shape[0]);
    std::vector<SampleRequest> requests;
    for (int64_t row = 0; row < shape[0]; ++row) {
      const std::vector<double> own = random_logits(random, size);
      given.insert(given.end(), own.begin(), own.end());
      requests.push_back(owners.emplace_back(random, size, with_lists).request);
    }
    const Tensor logits = floats(given, shape, random.pick_from(float_types()),
                                 trial % 2 == 0 ? Placement{} : random.placement(shape));
    Tensor out = empty({shape[0]}, DType::kInt64);
    context().set_num_threads(1 + trial % 3);
    sample_requests(context(), logits, requests, {out}, OnInvalid::kFlag);

    const std::vector<double> stored = logits.values();
    std::vector<int64_t> expected;
    for (const SampleRequest& request : requests) {
      const auto weights =
          oracle::weights(AxisRows(shape, 1).row(stored, std::ssize(expected)), request);
      expected.push_back(
          oracle::draw(weights, request.seed.value_or(0), request.step.value_or(0), 0));
    }
    ASSERT_EQ(out.integers(), expected) << trial;
  }
}

TEST_P(Draw, ProbabilitiesAreTheWeightsBitForBit) {
  Random random(7);
  for (int trial = 0; trial < 250; ++trial) {
    const Dims shape = {trial % 10 == 0 ? 25001 : random.pick({5, 100, 1025, 3000, 9001})};
    std::vector<double> given = random_logits(random, shape[0]);
    given[random.below(shape[0])] = 0;
    const Tensor logits = floats(given, shape, random.pick_from(float_types()));
    const SampleRequest request = RandomRequest(random, shape[0], false).request;
    Tensor out = empty(shape, DType::kFloat32, random.placement(shape));
    sampling_probs(context(), logits, out,
                   {.temperature = request.temperature,
                    .top_k = request.top_k,
                    .top_p = request.top_p,
                    .min_p = request.min_p});
    const std::vector<uint64_t> weights = oracle::weights(logits.values(), request);
    const auto total =
        static_cast<float>(std::accumulate(weights.begin(), weights.end(), uint64_t{0}));
    std::vector<double> expected;
    expected.reserve(weights.size());
    for (const uint64_t weight : weights) expected.push_back(static_cast<float>(weight) / total);
    ASSERT_TRUE(all_close(out.values(), expected, 0)) << trial;
  }
}

// Under seed 0 these steps give random numbers within 2^-28 of the ends of their range.
TEST_P(Draw, NoBannedTokenIsDrawnAtEitherEndOfTheRandomRange) {
  constexpr uint32_t kLowStep = 417155507;
  constexpr uint32_t kHighStep = 281667144;
  ASSERT_LT(oracle::philox({kLowStep}, {})[1], 16U);
  ASSERT_LT(~oracle::philox({kHighStep}, {})[1], 16U);
  std::vector<double> row(3000, -kInf);
  row[1] = row[2998] = -3;
  row[1000] = row[2000] = 0;
  EXPECT_THAT(tokens(row, 1, {.seed = 0, .step = kLowStep}), ElementsAre(1));
  EXPECT_THAT(tokens(row, 1, {.seed = 0, .step = kHighStep}), ElementsAre(2998));
  for (SampleOptions options : {SampleOptions{.top_k = 2}, {.top_p = .9}, {.min_p = .1}}) {
    options.seed = 0;
    options.step = kLowStep;
    EXPECT_THAT(tokens(row, 1, options), ElementsAre(1000));
    options.step = kHighStep;
    EXPECT_THAT(tokens(row, 1, options), ElementsAre(2000));
  }
}

TEST_P(Draw, EachMixOfFiltersPassesAChiSquareTest) {
  // The stand-in is slow, and the tests above hold it to the same tokens.
  const int64_t draws = on_gpu() ? 120 : 4000;
  std::vector<double> row = Random(8).normals(24, 1);
  for (double& logit : row) logit = static_cast<float>(logit);
  const TokenBias bias[] = {{3, 1.5F}};
  const int32_t allowed[] = {0x00FDFEFF};
  const int64_t output[] = {0, 5, 5};
  const Tensor bias_ids = ids({3}, {1});
  const Tensor bias_values = floats({1.5}, {1});
  const Tensor bitmask = ids({allowed[0]}, {1}, DType::kInt32);
  const Tensor output_ids = ids({0, 5, 5}, {3});
  for (int mix = 0; mix < 32; ++mix) {
    SampleRequest request{.temperature = (mix & 1) != 0 ? 1.6 : 1,
                          .top_k = (mix & 2) != 0 ? 12 : 0,
                          .top_p = (mix & 4) != 0 ? .85 : 1,
                          .min_p = (mix & 8) != 0 ? .15 : 0};
    SampleOptions options{.seed = mix,
                          .step = 0,
                          .temperature = request.temperature,
                          .top_k = request.top_k,
                          .top_p = request.top_p,
                          .min_p = request.min_p};
    if ((mix & 16) != 0) {
      request.logit_bias = bias;
      request.allowed = allowed;
      request.output_ids = output;
      options.bias_ids = bias_ids;
      options.bias_values = bias_values;
      options.allowed = bitmask;
      options.output_ids = output_ids;
      options.repetition_penalty = request.repetition_penalty = 1.2;
      options.presence_penalty = request.presence_penalty = .2;
      options.frequency_penalty = request.frequency_penalty = .1;
    }
    std::vector<double> counts(row.size());
    for (const int64_t token : tokens(row, draws, options)) ++counts.at(token);
    const std::vector<double> shares = oracle::probabilities(row, request);
    double statistic = 0;
    double freedom = -1;
    for (size_t i = 0; i < row.size(); ++i) {
      if (shares[i] == 0) {
        ASSERT_EQ(counts[i], 0) << mix;
        continue;
      }
      const double expected = shares[i] * static_cast<double>(draws);
      statistic += (counts[i] - expected) * (counts[i] - expected) / expected;
      ++freedom;
    }
    ASSERT_GE(freedom, 2) << mix;
    // Wilson and Hilferty's form of the point that is exceeded once in 10,000 times.
    const double variance = 2 / (9 * freedom);
    EXPECT_LT(statistic, freedom * std::pow(1 - variance + 3.72 * std::sqrt(variance), 3)) << mix;
  }
}

}  // namespace
}  // namespace logitkit::test
