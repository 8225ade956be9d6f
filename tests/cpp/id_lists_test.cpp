// token_logprobs with K ids a position, a support, and the statistics that trainers log.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "oracle/softmax.h"
#include "support/backend.h"
#include "support/head.h"
#include "support/matmul.h"

namespace logitkit::test {
namespace {

using ::testing::HasSubstr;
using Ids = std::vector<int64_t>;
using Values = std::vector<double>;

struct Result {
  Values logprobs;
  Ids is_top1;
  Values summaries[3];  // The entropy, the mean logit and log(sum(p^2)).
  Values grad;
};

// Appends one row's results. `support` is null for the whole row.
void add_expected(const OracleSoftmax& row, std::span<const int64_t> ids, const Ids* support,
                  const double* upstream, const std::array<double, 3>& of_summaries, Result& to) {
  const auto classes = std::ssize(row.logs);
  const auto is_allowed = [&](int64_t c) {
    return support == nullptr || std::ranges::count(*support, c) > 0;
  };
  Values kept = row.logits;
  for (int64_t c = 0; c < classes; ++c) kept[c] = is_allowed(c) ? kept[c] : -kInf;
  const OracleSoftmax scoring(kept.data(), classes);
  Values slopes(classes, 0);
  for (const int64_t id : ids) {
    const double factor = *upstream++;
    to.is_top1.push_back(id == row.argmax() ? 1 : 0);
    to.logprobs.push_back(id < 0 ? 0 : (is_allowed(id) ? scoring.logs[id] : -kInf));
    for (int64_t c = 0; c < classes && id >= 0; ++c) {
      if (is_allowed(c)) slopes[c] += factor * ((c == id ? 1 : 0) - std::exp(scoring.logs[c]));
    }
  }
  const double read = std::ranges::any_of(ids, [](int64_t id) { return id >= 0; }) ? 1 : 0;
  const double entropy = row.entropy();
  double squares = 0;
  for (const double log : row.logs) squares += std::exp(2 * log);
  to.summaries[0].push_back(read * entropy);
  to.summaries[1].push_back(read * std::reduce(row.logits.begin(), row.logits.end()) /
                            static_cast<double>(classes));
  to.summaries[2].push_back(read * std::log(squares));
  for (int64_t c = 0; c < classes; ++c) {
    const double p = std::exp(row.logs[c]);
    slopes[c] += of_summaries[1] / static_cast<double>(classes) -
                 of_summaries[0] * p * (row.logs[c] + entropy) +
                 of_summaries[2] * 2 * (p * p / squares - p);
    to.grad.push_back(read * slopes[c] * row.derivatives[c]);
  }
}

class IdLists : public BackendTest {
 protected:
  // `forward` is given the results to write.
  template <class Forward>
  static Result results_of(const Dims& ids, const Dims& positions, DType real,
                           const Forward& forward) {
    Tensor logprobs = empty(ids, real);
    Tensor is_top1 = empty(ids, DType::kBool);
    Tensor summaries[] = {empty(positions, real), empty(positions, real), empty(positions, real)};
    forward(TokenLogprobs{logprobs, summaries[0], is_top1, summaries[1], summaries[2]});
    const std::vector<uint8_t> flags = is_top1.bytes();
    return {logprobs.values(),
            {flags.begin(), flags.end()},
            {summaries[0].values(), summaries[1].values(), summaries[2].values()},
            {}};
  }

  Result run(const Tensor& logits, const Tensor& tokens, const TokenLogprobsOptions& options = {},
             const TokenLogprobsUpstream& upstream = {}) {
    const Dims positions(std::span(logits.shape().begin(), logits.shape().end() - 1));
    const DType real = logits.dtype() == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
    Result result = results_of(tokens.shape(), positions, real, [&](const TokenLogprobs& results) {
      token_logprobs(context(), logits, tokens, results, options);
    });
    Tensor grad = empty(logits.shape(), logits.dtype());
    token_logprobs_backward(context(), logits, tokens, upstream, grad, options);
    result.grad = grad.values();
    return result;
  }
};

TEST_P(IdLists, IdsMayRepeatAndBePadded) {
  const Result result = run(floats({0, 0, std::log(2), kNaN, 0, 0}, {2, 3}),
                            ids({2, -100, 0, 2, -100, -100, -100, -100}, {2, 4}));
  EXPECT_TRUE(all_close(result.logprobs, {-0.693147, 0, -1.386294, -0.693147, 0, 0, 0, 0}));
  EXPECT_EQ(result.is_top1, (Ids{1, 0, 0, 1, 0, 0, 0, 0}));
  EXPECT_TRUE(all_close(result.summaries[0], {1.5 * std::log(2), 0}));
  EXPECT_TRUE(all_close(result.summaries[1], {std::log(2) / 3, 0}));
  EXPECT_TRUE(all_close(result.summaries[2], {std::log(0.375), 0}));
  EXPECT_TRUE(all_close(result.grad, {0.25, -0.75, 0.5, 0, 0, 0}));
}

TEST_P(IdLists, ASupportIsASetAndOnlyChangesTheLogprobs) {
  const Tensor logits = floats({0, 0, 9, 1}, {4});
  const Tensor tokens = ids({1, 2}, {2});
  const Result whole = run(logits, tokens);
  const Result result = run(logits, tokens, {.support = ids({1, -100, 0, 1}, {4}, DType::kInt16)});
  EXPECT_TRUE(all_close(result.logprobs, {-std::log(2), -kInf}));
  EXPECT_TRUE(all_close(result.grad, {-1, 0, 0, 0}));
  EXPECT_EQ(result.is_top1, (Ids{0, 1}));
  for (int j = 0; j < 3; ++j) EXPECT_TRUE(all_close(result.summaries[j], whole.summaries[j]));
  for (const int64_t size : {0, 2}) {
    const Result nothing = run(logits, tokens, {.support = ids(Ids(size, -100), {size})});
    EXPECT_TRUE(all_close(nothing.logprobs, {-kInf, -kInf}));
    EXPECT_TRUE(all_close(nothing.grad, {0, 0, 0, 0}));
  }
}

TEST_P(IdLists, AConfidentRowKeepsItsRelativeAccuracy) {
  constexpr double kTiny = 2.0611536e-9;
  const Tensor logits = floats({0, 20, -kInf}, {3});
  const Tensor tokens = ids({0, 1, 2}, {3});
  const Tensor upstream = floats({0, 1, 0}, {3});
  for (const auto& support : {std::optional<ConstView>(), std::optional(tokens.input())}) {
    const Result result = run(logits, tokens, {.support = support}, {upstream.input()});
    EXPECT_TRUE(all_close(result.logprobs, {-20, -kTiny, -kInf}));
    EXPECT_TRUE(all_close(result.summaries[1], {-kInf}));
    EXPECT_TRUE(all_close(result.summaries[2], {-2 * kTiny}));
    EXPECT_TRUE(all_close(result.grad, {-kTiny, kTiny, 0}));
  }
}

TEST_P(IdLists, TheTopIdIsTheFirstAmongTies) {
  for (const int64_t classes : {4, 5000}) {
    Values row(classes, 0);
    row[1] = row[classes - 1] = 3;
    const Tensor logits = floats(row, {classes});
    EXPECT_EQ(run(logits, ids({classes - 1, 1, 0}, {3})).is_top1, (Ids{0, 1, 0}));
    EXPECT_EQ(run(logits, ids({classes - 1}, {})).is_top1, Ids{0});
  }
}

TEST_P(IdLists, ARowWithoutProbabilitiesIsNaNWhateverIsListed) {
  for (const Values& row : {Values{0, 0, kNaN}, {kNaN, 0, 0}, {0, 0, kInf}, Values(3, -kInf)}) {
    const Result result =
        run(floats(row, {3}), ids({0, -100}, {2}), {.support = ids({0, 1}, {2})}, {1.0, 1.0, 1.0});
    EXPECT_TRUE(all_close(result.logprobs, {kNaN, 0}));
    EXPECT_EQ(result.is_top1, (Ids{0, 0}));
    for (const Values& summary : result.summaries) EXPECT_TRUE(all_close(summary, {kNaN}));
    EXPECT_TRUE(all_close(result.grad, Values(3, kNaN)));
  }
}

TEST_P(IdLists, ABadIdOfEitherListIsNamedOrDeferred) {
  const Tensor logits = floats({0, 0, 0, 0}, {2, 2});
  const Tensor good = ids({0, 1, 0, 1}, {2, 2});
  const Tensor bad = ids({0, 0, 0, 2}, {2, 2});
  EXPECT_THAT(message_of<IndexError>([&] { run(logits, bad, {.support = bad}); }),
              HasSubstr("token_logprobs: ids[1, 1] is 2, outside the vocabulary [0, 2)."));
  EXPECT_THAT(message_of<IndexError>([&] { run(logits, good, {.support = bad}); }),
              HasSubstr("token_logprobs: support[1, 1] is 2, outside the vocabulary [0, 2)."));
  EXPECT_THAT(message_of<ValueError>([&] {
                run(logits, good, {.support = ids({0, 1}, {2})});
              }),
              HasSubstr("support has shape (2,), but logits (2, 2) needs (2,) and one more axis"));
  context().set_deferred_checks(true);
  const Result result = run(logits, bad);
  EXPECT_TRUE(all_close(result.logprobs, {-std::log(2), -std::log(2), kNaN, kNaN}));
  EXPECT_TRUE(all_close(result.grad, {1, -1, kNaN, kNaN}));
  EXPECT_EQ(error_of<IndexError>([&] { context().check(); }).facts().position, (Ids{1, 1}));
}

// Random lists for `count` rows, and the results that they should give.
struct Draw {
  Draw(Random& random, int64_t rows, int64_t classes)
      : count(rows), k(random.pick<int64_t>({1, 3, 40})), s(random.pick<int64_t>({-1, -1, 2, 70})) {
    const auto padded = [&](int64_t size) {
      Ids list = random.integers(count * size, classes);
      for (int64_t& id : list) id = random.chance(0.3) ? -100 : id;
      return list;
    };
    ids = padded(k);
    if (s > 0) support = padded(s);
    for (const double value : random.normals(count * k, 1)) {
      upstream.push_back(rounded(value, DType::kFloat32));
    }
    options = {random.pick({1.0, 0.7}), random.pick({1.0, 0.25})};
    if (random.chance(0.3)) options.softcap = 5;
    if (random.chance(0.6)) of_summaries = {0.5, -2, 1.5};
  }

  TokenLogprobsUpstream upstreams(const Tensor& of_logprobs) const {
    if (of_summaries[0] == 0) return {of_logprobs.input()};
    return {of_logprobs.input(), of_summaries[0], of_summaries[1], of_summaries[2]};
  }

  // Checks every result but the gradient, and returns the one that is expected.
  Values check(const Result& result, const Values& logits, double tolerance) const {
    const int64_t classes = std::ssize(logits) / count;
    Result expected;
    for (int64_t p = 0; p < count; ++p) {
      const Ids set = s > 0 ? Ids(&support[p * s], &support[p * s] + s) : Ids{};
      add_expected({&logits[p * classes], classes, options.temperature, options.logit_scale,
                    options.softcap.value_or(0)},
                   std::span(ids).subspan(p * k, k), s > 0 ? &set : nullptr, &upstream[p * k],
                   of_summaries, expected);
    }
    EXPECT_TRUE(all_close(result.logprobs, expected.logprobs, tolerance));
    EXPECT_EQ(result.is_top1, expected.is_top1);
    EXPECT_TRUE(all_close(result.summaries[0], expected.summaries[0], tolerance));
    for (const int j : {1, 2}) {
      EXPECT_TRUE(all_within(result.summaries[j], expected.summaries[j], Values(count, tolerance)));
    }
    return expected.grad;
  }

  int64_t count;
  int64_t k;
  int64_t s;  // -1 for no support.
  Ids ids;
  Ids support;
  Values upstream;
  std::array<double, 3> of_summaries{};
  TokenLogprobsOptions options;
};

TEST_P(IdLists, AgreeWithTheirDefinition) {
  Random random(20);
  for (int round = 0; round < 50; ++round) {
    SCOPED_TRACE(round);
    const int64_t classes = random.pick<int64_t>({1, 7, 33, 300, 5003});
    const int64_t rows = classes > 300 ? 1 : random.below(4) + 1;
    Draw draw(random, 2 * rows, classes);
    const auto placed = [&](const Ids& values, int64_t size) {
      return ids(values, {rows, 2, size}, DType::kInt32, random.placement({rows, 2, size}));
    };
    const Dims shape{rows, 2, classes};
    const DType dtype = random.pick_from(float_types());
    const Tensor logits =
        floats(random.normals(2 * rows * classes, 3), shape, dtype, random.placement(shape));
    const Tensor support = placed(draw.support, std::max<int64_t>(draw.s, 0));
    if (draw.s > 0) draw.options.support = support;
    const Tensor upstream = floats(draw.upstream, {rows, 2, draw.k}, DType::kFloat32,
                                   random.placement({rows, 2, draw.k}));
    const Result result =
        run(logits, placed(draw.ids, draw.k), draw.options, draw.upstreams(upstream));

    const double tolerance = dtype == DType::kFloat64 ? 1e-11 : 1e-5;
    const Values expected = draw.check(result, logits.values(), tolerance);
    Values tolerances;
    for (const double value : expected) tolerances.push_back(ulp(value, dtype) + tolerance);
    EXPECT_TRUE(all_within(result.grad, expected, tolerances));
  }
}

TEST_P(IdLists, AFusedHeadGivesTheResultsOfItsLogits) {
  Random random(21);
  for (int round = 0; round < 16; ++round) {
    SCOPED_TRACE(round);
    const ExactHead head(random, random.below(9) + 1, random.pick<int64_t>({5, 70}), 4);
    Draw draw(random, head.tokens, head.classes);
    const Tensor hidden = floats(head.hidden, {head.tokens, head.width});
    const Tensor weight = floats(head.weight, {head.classes, head.width});
    const Tensor bias = floats(head.bias, {head.classes});
    const Tensor tokens = ids(draw.ids, {head.tokens, draw.k});
    const Tensor support = ids(draw.support, {head.tokens, std::max<int64_t>(draw.s, 0)});
    if (draw.s > 0) draw.options.support = support;
    PlainMatmul matmul;
    const LinearOptions linear{bias, {}, random.pick<int64_t>({3000, 1 << 20}), &matmul};
    context().set_deferred_checks(random.chance(0.3));
    const Result result =
        results_of(tokens.shape(), {head.tokens}, DType::kFloat32, [&](const TokenLogprobs& to) {
          linear_token_logprobs(context(), hidden, weight, tokens, to, draw.options, linear);
        });
    Tensor grads[] = {empty(hidden.shape()), empty(weight.shape()), empty(bias.shape())};
    linear_token_logprobs_backward(context(), hidden, weight, tokens,
                                   draw.upstreams(floats(draw.upstream, tokens.shape())),
                                   {grads[0], grads[1], grads[2]}, draw.options, linear);

    const ExactHead expected = head.gradients(draw.check(result, head.logits(), 1e-5));
    const Values* of_tensors[] = {&expected.hidden, &expected.weight, &expected.bias};
    for (int i = 0; i < 3; ++i) {
      EXPECT_TRUE(all_within(grads[i].values(), *of_tensors[i], Values(grads[i].size(), 2e-5)));
    }
  }
}

LK_ON_EVERY_BACKEND(IdLists, id_lists);

}  // namespace
}  // namespace logitkit::test
