// The fused head at its edges, and against the oracles on logits that are computed in full.
#include "logitkit/linear_cross_entropy.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/matmul/providers.h"
#include "oracle/cross_entropy.h"
#include "oracle/token_logprobs.h"
#include "support/backend.h"
#include "support/matmul.h"
#include "support/random.h"

#if LOGITKIT_WITH_CUDA
#include "support/graph.h"
#endif

namespace logitkit::test {
namespace {

using ::testing::HasSubstr;
using Values = std::vector<double>;
using Ids = std::vector<int64_t>;

constexpr CrossEntropyOptions kNone{.reduction = Reduction::kNone};
constexpr CrossEntropyOptions kSum{.reduction = Reduction::kSum};

class FusedHead : public BackendTest {
 protected:
  struct Result {
    Values loss;
    Values input_grad;
    Values weight_grad;
  };

  Result run(const Tensor& input, const Tensor& weight, const Tensor& target,
             const CrossEntropyOptions& options = {}, const NumberOrView& upstream = 1.0) {
    Tensor loss = empty(options.reduction == Reduction::kNone ? target.shape() : Dims{});
    Tensor input_grad = empty(input.shape(), input.dtype());
    Tensor weight_grad = empty(weight.shape(), weight.dtype());
    linear_cross_entropy_with_grad(context(), input, weight, target, loss,
                                   {input_grad.output(), weight_grad.output()}, options, linear,
                                   upstream);
    return {loss.values(), input_grad.values(), weight_grad.values()};
  }

  PlainMatmul matmul;
  LinearOptions linear{.matmul = &matmul};
};

TEST_P(FusedHead, HonoursAnUpstreamForEachToken) {
  const Tensor upstream = floats({0, 3}, {2});
  const Result result = run(floats({1, 2}, {2, 1}), floats({0, 0}, {2, 1}), ids({0, 1}, {2}), kNone,
                            upstream.input());
  EXPECT_TRUE(all_close(result.weight_grad, {3, -3}));
}

TEST_P(FusedHead, SumsWeightGradientsInFloat32) {
  PlainMatmul narrow(true, false);
  PlainMatmul none(false, false);
  for (PlainMatmul* provider : {&matmul, &narrow, &none}) {
    linear = {.workspace_bytes = 1, .matmul = provider};
    // A sum in bfloat16 stalls at 256 terms, so the slow stand-in is given fewer.
    const int64_t rows = on_gpu() ? 300 : 1000;
    const Result result =
        run(floats(Values(rows, 1), {rows, 1}, DType::kBFloat16),
            floats({0, 0}, {2, 1}, DType::kBFloat16), ids(Ids(rows, 0), {rows}), kSum);
    EXPECT_TRUE(all_close(result.weight_grad, {-0.5 * rows, 0.5 * rows}, 0));
  }
}

TEST_P(FusedHead, AnIgnoredTokensNaNReachesNothing) {
  for (const bool deferred : {false, true}) {
    context().set_deferred_checks(deferred);
    const Result result =
        run(floats({kNaN, 2}, {2, 1}), floats({1, 1}, {2, 1}), ids({-100, 1}, {2}));
    EXPECT_TRUE(all_close(result.loss, {std::log(2)}));
    EXPECT_TRUE(all_close(result.input_grad, {0, 0}));
    EXPECT_TRUE(all_close(result.weight_grad, {1, -1}));
  }
}

TEST_P(FusedHead, NoSmallGradientIsDropped) {
  const Result result = run(floats({1}, {1, 1}), floats({30, 0}, {2, 1}), ids({0}, {1}));
  EXPECT_TRUE(all_close(result.weight_grad, {-std::exp(-30), std::exp(-30)}));
}

TEST_P(FusedHead, NothingCountedGivesNaNAndNoGradient) {
  const Tensor weight = floats({1, 2}, {2, 1});
  for (const int64_t rows : {0, 2}) {
    const Tensor input = floats(Values(rows, 1), {rows, 1});
    const Tensor target = ids(Ids(rows, -100), {rows});
    const Result result = run(input, weight, target);
    EXPECT_TRUE(all_close(result.loss, {kNaN}));
    EXPECT_TRUE(all_close(result.input_grad, Values(rows, 0)));
    EXPECT_TRUE(all_close(result.weight_grad, {0, 0}));
    EXPECT_TRUE(all_close(run(input, weight, target, kSum).loss, {0}));
  }
  EXPECT_EQ(matmul.multiplications(), 0);
}

TEST_P(FusedHead, MultipliesOnlyCountedTokensAndWantedGradients) {
  const Tensor input = floats(Values(600 * 3, 1), {600, 3});
  const Tensor weight = floats(Values(5 * 3, 1), {5, 3});
  Ids labels(600, -100);
  for (int i = 0; i < 600; i += 3) labels[i] = i % 5;
  const Tensor target = ids(labels, {600});
  Tensor loss = empty({});
  Tensor input_grad = empty({600, 3});
  constexpr int64_t kProduct = 200 * 3 * 5;
  linear_cross_entropy(context(), input, weight, target, loss, {}, linear);
  EXPECT_EQ(matmul.multiplications(), kProduct);
  linear_cross_entropy_with_grad(context(), input, weight, target, loss, {input_grad.output()}, {},
                                 linear);
  EXPECT_EQ(matmul.multiplications(), (1 + 2) * kProduct);
  EXPECT_TRUE(all_close(run(input, weight, target).loss, {std::log(5)}));
  EXPECT_EQ(matmul.multiplications(), (1 + 2 + 3) * kProduct);
}

TEST_P(FusedHead, HalfPrecisionProductsTakeFewShapesOnACpu) {
  if (on_gpu()) return;
  const Tensor weight = floats({0, 0, 0}, {3, 1}, DType::kBFloat16);
  // The number of tokens changes by ignored labels, by the batch's length, and in several chunks.
  for (const auto& [ignores, bytes] : {std::pair(true, 1 << 20), {false, 1 << 20}, {true, 60000}}) {
    PlainMatmul provider;
    linear = {.workspace_bytes = bytes, .matmul = &provider};
    for (int64_t counted = 600; counted > 300; counted -= 3) {
      const int64_t tokens = ignores ? 600 : counted;
      Ids labels(tokens, -100);
      std::fill_n(labels.begin(), counted, 0);
      const int64_t before = provider.multiplications();
      const Result result = run(floats(Values(tokens, 1), {tokens, 1}, DType::kBFloat16), weight,
                                ids(labels, {tokens}));
      ASSERT_TRUE(all_close(result.weight_grad, {-2.0 / 3, 1.0 / 3, 1.0 / 3}, 0x1p-7));
      // Three matmuls with three classes each, and at most an eighth more for the spare rows.
      ASSERT_LE(provider.multiplications() - before, 3 * 3 * counted * 9 / 8);
    }
    EXPECT_LE(provider.distinct_shapes(), 3 * 12);  // Exact sizes would give 3 * 100.
  }
}

TEST_P(FusedHead, AMaskedClassLeavesNoNaNInTheSpareRowsOfAProduct) {
  const Tensor bias = floats({0, 0, -kInf}, {3}, DType::kBFloat16);
  linear.linear_bias = bias.input();
  const Result result = run(floats({1, 1, 1}, {3, 1}, DType::kBFloat16),
                            floats({0, 0, 0}, {3, 1}, DType::kBFloat16), ids({0, 0, 0}, {3}), kSum);
  EXPECT_TRUE(all_close(result.weight_grad, {-1.5, 1.5, 0}));
}

TEST_P(FusedHead, ScalesLogitsWhoseDifferenceWouldOverflow) {
  const Result result =
      run(floats({1}, {1, 1}), floats({3e38, -3e38}, {2, 1}), ids({1}, {1}), {.logit_scale = 0.25});
  EXPECT_TRUE(all_close(result.loss, {1.5e38}));
  EXPECT_TRUE(all_close(result.weight_grad, {0.25, -0.25}));
}

TEST_P(FusedHead, OnlyTheFirstOfEqualLargestLogitsIsCorrect) {
  Tensor loss = empty({});
  Tensor counted = empty({}, DType::kInt64);
  Tensor correct = empty({}, DType::kInt64);
  Tensor entropy = empty({});
  // The ties are next to each other, in one span, and in different spans.
  for (const int64_t second : {2101, 2300, 4999}) {
    Values column(5000, -1);
    column[3] = 1;
    column[2100] = column[second] = 2;
    for (const int64_t id : {int64_t{3}, int64_t{2100}, second}) {
      linear_cross_entropy(context(), floats({1}, {1, 1}), floats(column, {5000, 1}),
                           ids({id}, {1}), loss, {}, linear, TokenStats{counted, correct, entropy});
      EXPECT_EQ(correct.integers(), Ids{id == 2100 ? 1 : 0}) << second << " " << id;
    }
  }
}

TEST_P(FusedHead, ASubnormalDifferenceDecidesTheCorrectClass) {
  Tensor loss = empty({});
  Tensor counted = empty({}, DType::kInt64);
  Tensor correct = empty({}, DType::kInt64);
  Tensor entropy = empty({});
  for (const int64_t classes : {2, 200}) {
    Values column(classes, 1.2e-38);
    column[1] = 1.3e-38;
    linear_cross_entropy(context(), floats({1}, {1, 1}), floats(column, {classes, 1}),
                         ids({1}, {1}), loss, {}, linear, TokenStats{counted, correct, entropy});
    EXPECT_EQ(correct.integers(), Ids{1}) << classes;
  }
}

TEST_P(FusedHead, StaysWithinItsWorkspace) {
  linear.workspace_bytes = 3 << 20;
  const int64_t rows = on_gpu() ? 800 : 1200;
  run(floats(Values(rows, 1), {rows, 1}), floats(Values(1024, 1), {1024, 1}),
      ids(Ids(rows, 0), {rows}));
  EXPECT_LE(context().workspace_bytes(), *linear.workspace_bytes);
}

TEST_P(FusedHead, FewTokensTakeLittleOfTheDefaultWorkspace) {
  PlainMatmul widening(false, false);
  linear.matmul = &widening;
  run(floats({1, 2}, {2, 1}, DType::kBFloat16), floats({0, 0}, {2, 1}, DType::kBFloat16),
      ids({0, 1}, {2}));
  EXPECT_LE(context().workspace_bytes(), 4 << 20);  // Tiles of full size would take 12 MiB.
}

TEST_P(FusedHead, TheFirstOfTiedClassesIsTheCorrectOne) {
  Values rows(3000, 0);
  rows[70] = rows[71] = rows[2900] = 1;
  Tensor loss = empty({});
  Tensor counted = empty({}, DType::kInt64);
  Tensor correct = empty({}, DType::kInt64);
  Tensor entropy = empty({});
  linear_cross_entropy(context(), floats(Values(5, 1), {5, 1}), floats(rows, {3000, 1}),
                       ids({70, 71, 2900, -100, 70}, {5}), loss, {}, linear,
                       TokenStats{counted, correct, entropy});
  EXPECT_EQ(counted.integers(), Ids{4});
  EXPECT_EQ(correct.integers(), Ids{2});
}

TEST_P(FusedHead, ABadLabelIsNamedBeforeAnyProductOrDeferred) {
  const Tensor input = floats({1, 1, 1, 1}, {2, 2, 1});
  const Tensor weight = floats({1, 1}, {2, 1});
  const Tensor target = ids({-100, 0, 7, 9}, {2, 2});
  EXPECT_THAT(message_of<IndexError>([&] { run(input, weight, target); }),
              HasSubstr("target[1, 0] is 7, outside the 2 classes [0, 2)."));
  EXPECT_EQ(matmul.multiplications(), 0);
  context().set_deferred_checks(true);
  const Result result = run(input, weight, target, kNone);
  EXPECT_TRUE(all_close(result.loss, {0, std::log(2), kNaN, kNaN}));
  EXPECT_TRUE(all_close(result.input_grad, {0, 0, kNaN, kNaN}));
  EXPECT_EQ(error_of<IndexError>([&] { context().check(); }).facts().position, (Ids{1, 0}));
  context().check();
}

TEST_P(FusedHead, RefusesBadArguments) {
  Tensor input = floats(Values(6, 1), {2, 3});
  const Tensor weight = floats(Values(12, 1), {4, 3});
  const Tensor target = ids({0, 1}, {2});
  Tensor loss = empty({});
  EXPECT_THAT(message_of<ValueError>([&] {
                run(input, floats(Values(12), {3, 4}), target);
              }),
              HasSubstr("Pass its transpose."));
  EXPECT_THAT(message_of<TypeError>([&] {
                run(input, floats(Values(12), {4, 3}, DType::kFloat16), target);
              }),
              HasSubstr("linear_weight is float16, but input is float32"));
  EXPECT_THAT(message_of<ValueError>([&] { run(input, weight, target, {.dim = 1}); }),
              HasSubstr("dim is 1"));
  EXPECT_THAT(message_of<ValueError>([&] {
                linear_cross_entropy_with_grad(context(), input, weight, target, loss,
                                               {input.output()}, {}, linear);
              }),
              HasSubstr("input_grad overlaps input"));
  linear.logits_dtype = DType::kFloat16;
  EXPECT_THAT(message_of<TypeError>([&] { run(input, weight, target); }),
              HasSubstr("logits_dtype is float16"));
  linear = {.workspace_bytes = 0};
  EXPECT_THAT(message_of<ValueError>([&] { run(input, weight, target); }),
              HasSubstr("workspace_bytes is 0"));
}

TEST_P(FusedHead, UsesTheBuiltInProviderOrSaysThatThereIsNone) {
  linear = {};
  const auto call = [&](DType dtype) {
    return run(floats({1, 2}, {2, 1}, dtype), floats({1, -1}, {2, 1}, dtype), ids({0, 1}, {2}),
               kSum);
  };
  if (!has_builtin_matmul(device().type)) {
    EXPECT_THAT(
        message_of<DeviceError>([&] { call(DType::kFloat32); }),
        HasSubstr(
            device().type == DeviceType::kMetal
                ? "logitkit has none of its own on Metal. Pass a Matmul."
                : "was missing when logitkit was built, or is now. Install it, or pass a Matmul."));
    return;
  }
  // The logits are (1, -1) and (2, -2), so the results depend on each of the three matmuls.
  // `first` and `second` are the probabilities that the two tokens give to the wrong class.
  const double first = 1 / (1 + std::exp(2));
  const double second = 1 / (1 + std::exp(-4));
  const auto expect_values = [&](const Result& result) {
    EXPECT_TRUE(all_close(result.loss, {-std::log(1 - first) - std::log(1 - second)}));
    EXPECT_TRUE(all_close(result.input_grad, {-2 * first, 2 * second}));
    EXPECT_TRUE(all_close(result.weight_grad, {2 * second - first, first - 2 * second}));
  };
  expect_values(call(DType::kFloat32));
  // cuBLAS and a CBLAS multiply float64, and oneDNN does not.
  if (on_cuda() || cpu::has_cblas()) return expect_values(call(DType::kFloat64));
  EXPECT_EQ(message_of<TypeError>([&] { call(DType::kFloat64); }),
            "linear_cross_entropy_with_grad: input is float64, but the matmul cannot "
            "multiply float64. Pass a Matmul that can.");
}

#if LOGITKIT_WITH_CUDA
TEST_P(FusedHead, AGraphFollowsNewLabels) {
  if (!on_cuda()) return;
  if (!PlainMatmul::is_capturable()) linear.matmul = nullptr;
  if (linear.matmul == nullptr && !has_builtin_matmul(DeviceType::kCuda)) GTEST_SKIP();
  const Tensor input = floats({1, 2}, {2, 1});
  const Tensor weight = floats({0, 0}, {2, 1});
  Tensor target = ids({0, -100}, {2});
  Tensor loss = empty({});
  Tensor grad = empty({2, 1});
  const auto call = [&] {
    linear_cross_entropy_with_grad(context(), input, weight, target, loss, {{}, grad.output()}, {},
                                   linear);
  };
  call();
  const Graph graph(context(), call);
  target.set_integers({1, 1});
  graph.replay();
  EXPECT_TRUE(all_close(grad.values(), {0.75, -0.75}));
}
#endif

// A random head. Its numbers are small multiples of a quarter, so every provider gives equal
// logits.
class RandomHead : public BackendTest {
 protected:
  struct Case {
    int64_t tokens, classes, hidden;
    Tensor input, weight, bias, target, input_grad, weight_grad, bias_grad;
    LinearOptions linear;
    Values logits;

    LinearGrads grads() {
      return {input_grad.output(), weight_grad.output(),
              linear.linear_bias ? std::optional(bias_grad.output()) : std::nullopt};
    }
  };

  Tensor quarters(const Dims& shape, int64_t count, DType dtype) {
    Values values = random.normals(count, 2);
    for (double& value : values) value = std::round(value) / 4;
    return floats(values, shape, dtype, random.placement(shape));
  }

  Case make_case() {
    const Dims positions{random.below(3) + 1, random.pick<int64_t>({1, 3, 13})};
    const int64_t tokens = positions[0] * positions[1];
    const int64_t classes = random.pick<int64_t>({1, 5, 37, 130, 2101});
    const int64_t hidden = classes > 1000 ? 2 : random.pick<int64_t>({0, 1, 3, 19, 35});
    const Dims shape{positions[0], positions[1], hidden};
    const DType dtype = random.pick_from(float_types());
    const auto maybe_wider = [&] {
      return dtype_size(dtype) == 2 && random.chance(0.5) ? DType::kFloat32 : dtype;
    };
    const auto grad = [&](const Dims& of) {
      return empty(of, maybe_wider(), random.placement(of));
    };
    Ids labels = random.integers(tokens, classes);
    for (int64_t i = 1; i < tokens; ++i) labels[i] = random.chance(0.3) ? -100 : labels[i];
    Case made{tokens,
              classes,
              hidden,
              quarters(shape, tokens * hidden, dtype),
              quarters({classes, hidden}, classes * hidden, dtype),
              quarters({classes}, classes, dtype),
              ids(labels, positions, DType::kInt16, random.placement(positions)),
              grad(shape),
              grad({classes, hidden}),
              grad({classes}),
              {.logits_dtype = maybe_wider(),
               .workspace_bytes = random.pick<int64_t>({9000, 60000, 1 << 20}),
               .matmul = &providers[random.below(3)]}};
    if (random.chance(0.5)) made.linear.linear_bias = made.bias.input();
    if (random.chance(0.4) && dtype != DType::kFloat64 && has_builtin_matmul(device().type)) {
      made.linear.matmul = nullptr;
    }
    context().set_deferred_checks(random.chance(0.3));
    const Values x = made.input.values();
    const Values w = made.weight.values();
    const Values b = made.linear.linear_bias ? made.bias.values() : Values(classes);
    for (int64_t t = 0; t < tokens; ++t) {
      for (int64_t c = 0; c < classes; ++c) {
        double sum = b[c];
        for (int64_t h = 0; h < hidden; ++h) sum += x[t * hidden + h] * w[c * hidden + h];
        made.logits.push_back(rounded(sum, *made.linear.logits_dtype));
      }
    }
    return made;
  }

  // Each term may be rounded to the head's dtype, and so may a chunk's sum and the whole.
  static void expect_gradients(const Case& of, const Values& logits_grad) {
    const DType dtype = of.input.dtype();
    const double slack = dtype == DType::kFloat64 ? 1e-12 : 2e-6;
    struct Sums {
      Values values;
      Values tolerances;
    };
    const auto sums = [](int64_t count) { return Sums{Values(count), Values(count, 1e-7)}; };
    Sums input = sums(of.tokens * of.hidden);
    Sums weight = sums(of.classes * of.hidden);
    Sums bias = sums(of.classes);
    const Values x = of.input.values();
    const Values w = of.weight.values();
    for (int64_t t = 0; t < of.tokens; ++t) {
      for (int64_t c = 0; c < of.classes; ++c) {
        const double grad = logits_grad[t * of.classes + c];
        const double error = 3 * ulp(grad, dtype) + slack * (1 + 5 * std::abs(grad));
        const auto add = [&](Sums& to, int64_t at, double factor) {
          to.values[at] += grad * factor;
          to.tolerances[at] += error * std::abs(factor);
        };
        add(bias, c, 1);
        for (int64_t h = 0; h < of.hidden; ++h) {
          add(input, t * of.hidden + h, w[c * of.hidden + h]);
          add(weight, c * of.hidden + h, x[t * of.hidden + h]);
        }
      }
    }
    EXPECT_TRUE(all_within(of.input_grad.values(), input.values, input.tolerances));
    EXPECT_TRUE(all_within(of.weight_grad.values(), weight.values, weight.tolerances));
    if (!of.linear.linear_bias) return;
    EXPECT_TRUE(all_within(of.bias_grad.values(), bias.values, bias.tolerances));
  }

  struct Logprobs {
    Values logprobs, entropy, grad;
  };

  static Logprobs oracle_logprobs(const Case& of, const Values& of_logprobs,
                                  const Values& of_entropy, const TokenLogprobsOptions& options) {
    Logprobs out{Values(of.tokens), Values(of.tokens), Values(of.logits.size())};
    const Ids labels = of.target.integers();
    const OracleTokenLogprobs call{of.tokens,
                                   of.classes,
                                   of.logits.data(),
                                   labels.data(),
                                   of_logprobs.data(),
                                   of_entropy.data(),
                                   options.ignore_index,
                                   options.temperature,
                                   options.logit_scale,
                                   options.softcap.value_or(0),
                                   out.logprobs.data(),
                                   out.entropy.data(),
                                   out.grad.data()};
    oracle_token_logprobs(&call);
    return out;
  }

  Random random{6};
  PlainMatmul providers[3] = {PlainMatmul(), PlainMatmul(true, false), PlainMatmul(false, false)};
};

TEST_P(RandomHead, LossAndStatisticsAgreeWithTheOracle) {
  for (int round = 0; round < 40; ++round) {
    SCOPED_TRACE(round);
    Case head = make_case();
    CrossEntropyOptions options{
        .reduction = random.pick({Reduction::kNone, Reduction::kMean, Reduction::kSum}),
        .label_smoothing = random.pick({0.0, 0.1}),
        .logit_scale = random.pick({1.0, 0.5}),
        .z_loss = random.pick({0.0, 0.0, 1e-3})};
    if (random.chance(0.3)) options.softcap = 4;
    Values weights(head.classes);
    for (double& weight : weights) weight = rounded(0.5 + random.uniform(), DType::kFloat32);
    const Tensor class_weights = floats(weights, {head.classes});
    if (random.chance(0.5)) options.weight = class_weights.input();
    if (options.reduction == Reduction::kMean && random.chance(0.3)) options.normalizer = 7.0;
    const bool per_token = options.reduction == Reduction::kNone;
    const Dims shape = per_token ? head.target.shape() : Dims{};
    const Tensor upstream = quarters(shape, per_token ? head.tokens : 1, DType::kFloat32);
    Tensor loss = empty(shape, usable(DType::kFloat64), random.placement(shape));
    Tensor counted = empty({}, DType::kInt64);
    Tensor correct = empty({}, DType::kInt64);
    Tensor entropy = empty({});
    linear_cross_entropy_with_grad(context(), head.input, head.weight, head.target, loss,
                                   head.grads(), options, head.linear, upstream.input(),
                                   TokenStats{counted, correct, entropy});

    const Ids labels = head.target.integers();
    const Values seeds = per_token ? upstream.values() : Values(head.tokens, upstream.item());
    Values losses(head.tokens);
    Values grad(head.logits.size());
    Values terms(head.logits.size());
    const OracleCrossEntropy call{head.tokens,
                                  head.classes,
                                  head.logits.data(),
                                  labels.data(),
                                  nullptr,
                                  options.weight ? weights.data() : nullptr,
                                  seeds.data(),
                                  -100,
                                  options.label_smoothing,
                                  options.logit_scale,
                                  options.softcap.value_or(0),
                                  options.z_loss,
                                  losses.data(),
                                  grad.data(),
                                  terms.data()};
    double divisor = oracle_cross_entropy(&call);
    divisor = options.normalizer ? 7 : options.reduction == Reduction::kMean ? divisor : 1;
    for (double& value : grad) value /= divisor;
    const double total = std::accumulate(losses.begin(), losses.end(), 0.0);
    EXPECT_TRUE(all_close(loss.values(), per_token ? losses : Values{total / divisor}));
    expect_gradients(head, grad);

    const Values entropies =
        oracle_logprobs(head, seeds, seeds, {1, options.logit_scale, options.softcap}).entropy;
    int64_t hits = 0;
    for (int64_t t = 0; t < head.tokens; ++t) {
      const auto row = head.logits.begin() + t * head.classes;
      hits += std::max_element(row, row + head.classes) - row == labels[t] ? 1 : 0;
    }
    EXPECT_EQ(counted.integers()[0], head.tokens - std::count(labels.begin(), labels.end(), -100));
    EXPECT_EQ(correct.integers()[0], hits);
    EXPECT_TRUE(
        all_close(entropy.values(), {std::accumulate(entropies.begin(), entropies.end(), 0.0)}));
  }
}

TEST_P(RandomHead, LogprobsAgreeWithTheOracle) {
  for (int round = 0; round < 25; ++round) {
    SCOPED_TRACE(round);
    Case head = make_case();
    TokenLogprobsOptions options{random.pick({1.0, 0.7}), random.pick({1.0, 0.5})};
    if (random.chance(0.3)) options.softcap = 4;
    const Dims& shape = head.target.shape();
    Tensor logprobs = empty(shape, DType::kFloat32, random.placement(shape));
    Tensor entropy = empty(shape, DType::kFloat32, random.placement(shape));
    const Tensor of_logprobs = quarters(shape, head.tokens, DType::kFloat32);
    const Tensor of_entropy = quarters(shape, head.tokens, DType::kFloat32);
    TokenLogprobs results{logprobs};
    TokenLogprobsUpstream upstream{of_logprobs.input()};
    if (random.chance(0.7)) {
      results.entropy = entropy.output();
      upstream.entropy = of_entropy.input();
    }
    linear_token_logprobs(context(), head.input, head.weight, head.target, results, options,
                          head.linear);
    linear_token_logprobs_backward(context(), head.input, head.weight, head.target, upstream,
                                   head.grads(), options, head.linear);
    const Logprobs expected =
        oracle_logprobs(head, of_logprobs.values(),
                        results.entropy ? of_entropy.values() : Values(head.tokens), options);
    EXPECT_TRUE(all_close(logprobs.values(), expected.logprobs));
    if (results.entropy) {
      EXPECT_TRUE(all_close(entropy.values(), expected.entropy));
    }
    expect_gradients(head, expected.grad);
  }
}

LK_ON_EVERY_BACKEND(FusedHead, choose_tokens);
LK_ON_EVERY_BACKEND(RandomHead, choose_tokens);

}  // namespace
}  // namespace logitkit::test
