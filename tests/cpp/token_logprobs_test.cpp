// token_logprobs at its edges, and against the oracle.
#include "logitkit/token_logprobs.h"

#include <cmath>

#include "oracle/token_logprobs.h"
#include "support/backend.h"
#include "support/random.h"

namespace logitkit::test {
namespace {

using ::testing::HasSubstr;
using Values = std::vector<double>;

class Logprobs : public BackendTest {
 protected:
  struct Result {
    Values logprobs;
    Values entropy;
    Values grad;
  };

  Result run(const Tensor& logits, const Tensor& tokens, const TokenLogprobsUpstream& upstream,
             const TokenLogprobsOptions& options = {}) {
    const DType real = logits.dtype() == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
    Tensor logprobs = empty(tokens.shape(), real);
    Tensor entropy = empty(tokens.shape(), real);
    Tensor grad = empty(logits.shape(), logits.dtype());
    TokenLogprobs results{logprobs};
    if (upstream.entropy) results.entropy = entropy.output();
    token_logprobs(context(), logits, tokens, results, options);
    token_logprobs_backward(context(), logits, tokens, upstream, grad, options);
    return {logprobs.values(), entropy.values(), grad.values()};
  }
};

TEST_P(Logprobs, AMaskedClassAddsNoEntropy) {
  const Result result = run(floats({1, 0, -kInf}, {3}), ids({0}, {}), {0.0, 1.0});
  EXPECT_TRUE(all_close(result.logprobs, {-0.3132617}));
  EXPECT_TRUE(all_close(result.entropy, {0.582203}));
  EXPECT_TRUE(all_close(result.grad, {-0.196612, 0.196612, 0}));
}

TEST_P(Logprobs, AnIgnoredRowIsNeverRead) {
  const Result result = run(floats({kNaN, 1, 0, 0}, {2, 2}), ids({-100, 1}, {2}), {1.0, 1.0});
  EXPECT_TRUE(all_close(result.logprobs, {0, -std::log(2)}));
  EXPECT_TRUE(all_close(result.entropy, {0, std::log(2)}));
  EXPECT_TRUE(all_close(result.grad, {0, 0, -0.5, 0.5}));
}

TEST_P(Logprobs, AConfidentRowKeepsItsRelativeAccuracy) {
  constexpr double kTiny = 2.0611536e-9;
  const Result plain = run(floats({20, 0}, {2}), ids({0}, {}), {1.0});
  const Result both = run(floats({20, 0}, {2}), ids({0}, {}), {1.0, 0.0});
  for (const Result& result : {plain, both}) {
    EXPECT_TRUE(all_close(result.logprobs, {-kTiny}));
    EXPECT_TRUE(all_close(result.grad, {kTiny, -kTiny}));
  }
  EXPECT_TRUE(all_close(both.entropy, {21 * kTiny}));
}

TEST_P(Logprobs, ARowWithoutProbabilitiesIsNaN) {
  for (const int64_t classes : {2, 2500}) {
    for (const double odd : {kNaN, kInf, -kInf}) {
      Values row(classes, odd == -kInf ? odd : 0);
      row.back() = odd;
      const Result result = run(floats(row, {classes}), ids({0}, {}), {1.0, 1.0});
      EXPECT_TRUE(all_close(result.logprobs, {kNaN}));
      EXPECT_TRUE(all_close(result.entropy, {kNaN}));
      EXPECT_TRUE(all_close(result.grad, Values(classes, kNaN)));
    }
  }
}

TEST_P(Logprobs, AMaskedIdHasMinusInfinityAndAFiniteGradient) {
  Values row(3000, -kInf);
  row[2998] = row[2999] = 5;
  const Result result = run(floats(row, {3000}), ids({0}, {}), {1.0, 1.0});
  Values grad(3000, 0);
  grad[0] = 1;
  grad[2998] = grad[2999] = -0.5;
  EXPECT_TRUE(all_close(result.logprobs, {-kInf}));
  EXPECT_TRUE(all_close(result.entropy, {std::log(2)}));
  EXPECT_TRUE(all_close(result.grad, grad));
}

TEST_P(Logprobs, ABadIdIsNamedOrDeferred) {
  const Tensor logits = floats({0, 0, 0, 0}, {2, 2});
  const Tensor tokens = ids({1, 2}, {2});
  for (const TokenLogprobsUpstream& upstream : {TokenLogprobsUpstream{}, {1.0, 1.0}}) {
    context().set_deferred_checks(false);
    EXPECT_THAT(message_of<IndexError>([&] { run(logits, tokens, upstream); }),
                HasSubstr("token_logprobs: ids[1] is 2, outside the vocabulary [0, 2)."));
    context().set_deferred_checks(true);
    const Result result = run(logits, tokens, upstream);
    EXPECT_TRUE(all_close(result.logprobs, {-std::log(2), kNaN}));
    EXPECT_TRUE(all_close(result.grad, {-0.5, 0.5, kNaN, kNaN}));
    EXPECT_EQ(error_of<IndexError>([&] { context().check(); }).facts().op, "token_logprobs");
  }
}

TEST_P(Logprobs, AnExtremeIdOverflowsNothingInAMisalignedRow) {
  context().set_deferred_checks(true);
  for (const int64_t id : {INT64_MAX, INT64_MIN}) {
    for (const TokenLogprobsUpstream& upstream : {TokenLogprobsUpstream{}, {1.0, 1.0}}) {
      const Result result = run(floats(Values(18, 0), {2, 9}), ids({id, id}, {2}), upstream);
      EXPECT_TRUE(all_close(result.grad, Values(18, kNaN)));
      EXPECT_THROW(context().check(), IndexError);
    }
  }
}

TEST_P(Logprobs, RefusesBadArguments) {
  Tensor logits = floats({0, 0, 0, 0}, {2, 2});
  const Tensor tokens = ids({1, 0}, {2});
  for (const double temperature : {0.0, -1.0, kNaN, kInf}) {
    EXPECT_THAT(message_of<ValueError>([&] { run(logits, tokens, {}, {temperature}); }),
                HasSubstr("temperature is"));
  }
  EXPECT_THAT(message_of<ValueError>([&] { run(logits, ids({1}, {1}), {}); }),
              HasSubstr("ids has shape (1,), but logits (2, 2) needs (2,)"));
  EXPECT_THAT(message_of<TypeError>([&] {
                run(logits, floats({1, 0}, {2}), {});
              }),
              HasSubstr("ids is float32"));
  EXPECT_THAT(message_of<ValueError>(
                  [&] { token_logprobs_backward(context(), logits, tokens, {}, logits); }),
              HasSubstr("grad overlaps logits"));
}

TEST_P(Logprobs, AgreesWithTheOracle) {
  Random random(6);
  for (int round = 0; round < 60; ++round) {
    SCOPED_TRACE(round);
    const int64_t classes = random.pick<int64_t>({1, 2, 7, 33, 100, 300, 1024, 1031, 5003});
    const Dims positions{random.below(classes <= 300 ? 6000 / (classes + 20) : 3) + 1,
                         random.below(3)};
    const Dims shape{positions[0], positions[1], classes};
    const int64_t count = positions[0] * positions[1];
    const DType dtype = random.pick_from(float_types());
    const Tensor logits =
        floats(random.normals(count * classes, 3), shape, dtype, random.placement(shape));
    std::vector<int64_t> tokens = random.integers(count, classes);
    for (int64_t& token : tokens) token = random.chance(0.2) ? -100 : token;
    const bool with_entropy = random.chance(0.75);
    const Tensor of_logprobs =
        floats(random.normals(count, 1), positions, DType::kFloat32, random.placement(positions));
    const Tensor of_entropy = floats(random.normals(count, with_entropy ? 1 : 0), positions,
                                     DType::kFloat32, random.placement(positions));
    TokenLogprobsOptions options{random.pick({1.0, 0.7}), random.pick({1.0, 0.25})};
    if (random.chance(0.3)) options.softcap = 5;
    TokenLogprobsUpstream upstream{of_logprobs.input()};
    if (with_entropy) upstream.entropy = of_entropy.input();
    const Result result =
        run(logits, ids(tokens, positions, DType::kInt32, random.placement(positions)), upstream,
            options);

    Result expected{Values(count), Values(count), Values(count * classes)};
    const Values inputs[] = {logits.values(), of_logprobs.values(), of_entropy.values()};
    const OracleTokenLogprobs call{count,
                                   classes,
                                   inputs[0].data(),
                                   tokens.data(),
                                   inputs[1].data(),
                                   inputs[2].data(),
                                   -100,
                                   options.temperature,
                                   options.logit_scale,
                                   options.softcap.value_or(0),
                                   expected.logprobs.data(),
                                   expected.entropy.data(),
                                   expected.grad.data()};
    oracle_token_logprobs(&call);
    const double relative = dtype == DType::kFloat64 ? 1e-11 : 1e-5;
    EXPECT_TRUE(all_close(result.logprobs, expected.logprobs, relative));
    if (with_entropy) {
      EXPECT_TRUE(all_close(result.entropy, expected.entropy, relative));
    }
    Values tolerances;
    for (const double value : expected.grad) tolerances.push_back(ulp(value, dtype) + relative);
    EXPECT_TRUE(all_within(result.grad, expected.grad, tolerances));
  }
}

LK_ON_EVERY_BACKEND(Logprobs, token_logprobs);

}  // namespace
}  // namespace logitkit::test
