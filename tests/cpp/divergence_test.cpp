// divergence and linear_divergence at their edges, and against their definition in float64.
#include "logitkit/divergence.h"

#include <cmath>

#include "ops/divergence.h"
#include "oracle/softmax.h"
#include "problems/divergence.h"
#include "support/backend.h"
#include "support/head.h"
#include "support/matmul.h"

namespace logitkit::test {
namespace {

using ::testing::HasSubstr;
using Values = std::vector<double>;

constexpr double kBetas[] = {0, 0.3, 1};
// A row in a panel, a row in one block, and a row of many blocks and several spans.
constexpr int64_t kWidths[] = {3, 100, 9000};

struct Result {
  Values loss;
  Values grad;
};

// Appends one position's divergence, and its gradient times `upstream`.
void add_expected(const OracleSoftmax& q, const OracleSoftmax& p, double beta, double upstream,
                  Result& to) {
  const size_t classes = q.logs.size();
  // The KL of `from` to the mixture in which the teacher has this share, and each class's log
  // ratio.
  const auto kl = [&](const OracleSoftmax& from, double share, Values& ratios) {
    double sum = 0;
    for (size_t c = 0; c < classes; ++c) {
      const double mixture = share * std::exp(p.logs[c]) + (1 - share) * std::exp(q.logs[c]);
      ratios.push_back(std::isinf(from.logs[c]) ? 0 : from.logs[c] - std::log(mixture));
      sum += std::exp(from.logs[c]) * ratios.back();
    }
    return sum;
  };
  Values ratios;
  Values unused;
  const double of_student = kl(q, beta, ratios);
  const double of_teacher = kl(p, beta, unused);
  const double weight = beta == 1 ? 1 : 1 - beta;
  to.loss.push_back(beta == 0 ? of_teacher
                              : weight * of_student + (beta < 1 ? beta * of_teacher : 0));
  for (size_t c = 0; c < classes; ++c) {
    const double slope = beta == 0 ? std::exp(q.logs[c]) - std::exp(p.logs[c])
                                   : weight * std::exp(q.logs[c]) * (ratios[c] - of_student);
    to.grad.push_back(upstream * slope * q.derivatives[c]);
  }
}

::testing::AssertionResult is_near(const Values& actual, const Values& expected, double relative,
                                   double absolute) {
  Values tolerances;
  for (const double value : expected) {
    tolerances.push_back(std::max(relative * std::abs(value), absolute));
  }
  return all_within(actual, expected, tolerances);
}

class Divergence : public BackendTest {
 protected:
  Result run(const Tensor& student, const Tensor& teacher, const DivergenceOptions& options,
             const NumberOrView& upstream = 1.0) {
    const Dims& shape = student.shape();
    const Dims positions(std::span(shape.begin(), shape.end() - 1));
    const Dims loss_shape = options.reduction == Reduction::kNone ? positions : Dims{};
    const DType real = student.dtype() == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
    Tensor loss = empty(loss_shape, real);
    Tensor alone = empty(loss_shape, real);
    Tensor grad = empty(shape, student.dtype());
    divergence(context(), student, teacher, alone, options);
    divergence_with_grad(context(), student, teacher, loss, grad, options, upstream);
    EXPECT_TRUE(all_close(alone.values(), loss.values(), 0));

    // As autograd calls it: backward takes the statistics that forward saved.
    Tensor stats = empty({element_count(positions), kDivergenceStats}, real);
    Tensor later = empty(shape, student.dtype());
    divergence_call(context(), "forward",
                    {.student = student, .teacher = teacher, .loss = alone, .stats_out = stats},
                    options);
    divergence_call(context(), "backward",
                    {.student = student,
                     .teacher = teacher,
                     .grad = later,
                     .upstream = upstream,
                     .stats_in = stats},
                    options);
    EXPECT_TRUE(all_close(later.values(), grad.values(), 0));
    return {loss.values(), grad.values()};
  }

  // One position, whose classes are spread over a row of `width` that is otherwise -inf.
  Result run_spread(const Values& student, const Values& teacher, double beta, int64_t width = 3) {
    const int64_t step = (width - 1) / (std::ssize(student) - 1);
    const auto spread = [&](const Values& values) {
      Values row(width, -kInf);
      for (size_t c = 0; c < values.size(); ++c) row[c * step] = values[c];
      return floats(row, {width});
    };
    const Result whole = run(spread(student), spread(teacher), {.beta = beta});
    Result result{whole.loss, {}};
    for (int64_t c = 0; c < width; ++c) {
      if (c % step == 0 && c / step < std::ssize(student)) {
        result.grad.push_back(whole.grad[c]);
      } else if (!std::isnan(whole.grad[0])) {
        EXPECT_EQ(whole.grad[c], 0) << "at a class that both sides mask";
      }
    }
    return result;
  }
};

TEST_P(Divergence, TheEndsOfBetaAreTheTwoKLs) {
  for (const int64_t width : kWidths) {
    EXPECT_TRUE(all_close(run_spread({1, 2, 3}, {3, 2, 1}, 0, width).loss, {1.150421}));
    EXPECT_TRUE(all_close(run_spread({1, 2, 3}, {3, 2, 1}, 0.5, width).loss, {0.247588}));
    EXPECT_TRUE(all_close(run_spread({0, 0}, {0, std::log(3)}, 0, width).loss, {0.130812}));
    EXPECT_TRUE(all_close(run_spread({0, 0}, {0, std::log(3)}, 1, width).loss, {0.143841}));
  }
}

TEST_P(Divergence, ATokenThatOneSideMasksIsInfiniteOnlyForItsKL) {
  for (const int64_t width : kWidths) {
    // The other side's probability may even underflow.
    for (const double other : {0.0, -300.0}) {
      const Result forward = run_spread({0, -kInf}, {0, other}, 0, width);
      EXPECT_TRUE(all_close(forward.loss, {kInf}));
      EXPECT_TRUE(all_close(forward.grad, other == 0 ? Values{0.5, -0.5} : Values{0, 0}));
      const Result reverse = run_spread({other, 0}, {-kInf, 0}, 1, width);
      EXPECT_TRUE(all_close(reverse.loss, {kInf}));
      EXPECT_TRUE(all_close(reverse.grad, {kNaN, kNaN}));
    }
    EXPECT_TRUE(all_close(run_spread({0, 0}, {-kInf, 0}, 0, width).loss, {std::log(2)}));
    EXPECT_TRUE(all_close(run_spread({-kInf, 0}, {0, 0}, 1, width).loss, {std::log(2)}));
    EXPECT_TRUE(all_close(run_spread({0, -kInf}, {-kInf, 0}, 0.5, width).loss, {std::log(2)}));
  }
}

TEST_P(Divergence, NothingUnderflowsOrOverflowsToNaN) {
  constexpr double kLowest = std::numeric_limits<float>::lowest();
  for (const int64_t width : kWidths) {
    EXPECT_TRUE(all_close(run_spread({0, -300}, {-300, 0}, 0, width).loss, {300}));
    EXPECT_TRUE(all_close(run_spread({0, -300}, {-300, 0}, 1, width).loss, {300}));
    EXPECT_TRUE(all_close(run_spread({0, -300}, {-300, 0}, 0.5, width).loss, {0.693147}));
    EXPECT_TRUE(is_near(run_spread({0, -300}, {-300, 0}, 1e-60, width).loss, {0}, 0, 1e-20));
    for (const double beta : kBetas) {
      const Result masked = run_spread({kLowest, 1, 2}, {kLowest, 5, 3}, beta, width);
      const Result plain = run_spread({1, 2}, {5, 3}, beta);
      EXPECT_TRUE(all_close(masked.loss, plain.loss));
      EXPECT_TRUE(all_close(masked.grad, {0, plain.grad[0], plain.grad[1]}));
    }
  }
  const Result huge = run(floats({3e38, -3e38}, {2}), floats({-kInf, 0}, {2}), {.temperature = 4});
  EXPECT_TRUE(all_close(huge.loss, {1.5e38}));
}

TEST_P(Divergence, TwoConfidentRowsKeepTheGradientOfTheirTopClass) {
  const double slope = 1 / (1 + std::exp(20)) - 1 / (1 + std::exp(22));
  for (const int64_t width : kWidths) {
    EXPECT_TRUE(is_near(run_spread({20, 0}, {22, 0}, 0, width).grad, {-slope, slope}, 1e-5, 0));
    EXPECT_TRUE(is_near(run_spread({0, 20}, {0, 22}, 0, width).grad, {slope, -slope}, 1e-5, 0));
  }
}

TEST_P(Divergence, ARowWithoutProbabilitiesIsNaN) {
  for (const int64_t width : kWidths) {
    for (const double beta : kBetas) {
      for (const Values& odd : {Values{0, kNaN}, {kInf, 0}, {-kInf, -kInf}}) {
        for (const Result& result :
             {run_spread(odd, {0, 1}, beta, width), run_spread({0, 1}, odd, beta, width)}) {
          EXPECT_TRUE(all_close(result.loss, {kNaN}));
          EXPECT_TRUE(all_close(result.grad, {kNaN, kNaN}));
        }
      }
    }
  }
}

TEST_P(Divergence, AMaskedPositionIsNeitherReadNorCounted) {
  const Tensor student = floats({kNaN, 0, 0, 0}, {2, 2});
  const Tensor teacher = floats({0, kNaN, -kInf, 0}, {2, 2});
  const Tensor mask = ids({0, 7}, {2}, DType::kUInt8);
  const Result mean = run(student, teacher, {.mask = mask});
  EXPECT_TRUE(all_close(mean.loss, {std::log(2)}));
  EXPECT_TRUE(all_close(mean.grad, {0, 0, 0.5, -0.5}));
  const Result normalized = run(student, teacher, {.mask = mask, .normalizer = 4.0});
  EXPECT_TRUE(all_close(normalized.loss, {std::log(2) / 4}));
  EXPECT_TRUE(all_close(normalized.grad, {0, 0, 0.125, -0.125}));

  const Tensor none = ids({0, 0}, {2}, DType::kBool);
  const Result nothing = run(student, teacher, {.beta = 0.5, .mask = none});
  EXPECT_TRUE(all_close(nothing.loss, {kNaN}));
  EXPECT_TRUE(all_close(nothing.grad, {0, 0, 0, 0}));
  EXPECT_TRUE(
      all_close(run(empty({0, 2}), empty({0, 2}), {.reduction = Reduction::kSum}).loss, {0}));
}

TEST_P(Divergence, VocabSizeLeavesThePaddingUnread) {
  const Tensor student = floats({0, 0, kNaN, kNaN}, {4});
  const Tensor teacher = floats({-kInf, 0, kNaN}, {3});
  EXPECT_THAT(
      message_of<ValueError>([&] { run(student, teacher, {}); }),
      AllOf(HasSubstr("teacher has 3 classes, but student has 4"), HasSubstr("vocab_size")));
  EXPECT_THAT(message_of<ValueError>([&] { run(student, teacher, {.vocab_size = 4}); }),
              HasSubstr("vocab_size is 4, but teacher has 3 classes"));
  const Result result = run(student, teacher, {.vocab_size = 2});
  EXPECT_TRUE(all_close(result.loss, {std::log(2)}));
  EXPECT_TRUE(all_close(result.grad, {0.5, -0.5, 0, 0}));
}

TEST_P(Divergence, RefusesBadArguments) {
  Tensor logits = floats({0, 0, 0, 0}, {2, 2});
  const auto refusal = [&](const DivergenceOptions& options) {
    return message_of<ValueError>([&] { run(logits, logits, options); });
  };
  for (const double beta : {-0.1, 1.5, kNaN}) EXPECT_THAT(refusal({beta}), HasSubstr("beta is"));
  EXPECT_THAT(refusal({.temperature = 0}), HasSubstr("temperature is 0, but must be above 0"));
  EXPECT_THAT(refusal({.reduction = Reduction::kSum, .normalizer = 2.0}), HasSubstr("normalizer"));
  EXPECT_THAT(refusal({.mask = ids({1}, {1}, DType::kBool)}), HasSubstr("mask has shape (1,)"));
  EXPECT_THAT(message_of<TypeError>([&] {
                run(logits, logits, {.mask = ids({1, 1}, {2})});
              }),
              HasSubstr("mask != 0"));
  EXPECT_THAT(message_of<ValueError>([&] {
                run(logits, empty({1, 2}), {});
              }),
              HasSubstr("teacher has shape (1, 2), but student has shape (2, 2)"));
  Tensor loss = empty({});
  EXPECT_THAT(message_of<ValueError>(
                  [&] { divergence_with_grad(context(), logits, logits, loss, logits); }),
              HasSubstr("grad overlaps student"));
}

TEST_P(Divergence, AgreesWithItsDefinition) {
  Random random(18);
  for (int round = 0; round < 90; ++round) {
    SCOPED_TRACE(round);
    const int64_t classes = random.pick<int64_t>({1, 2, 7, 33, 300, 1031, 5003, 34001});
    const Dims positions{random.below(1500 / (classes + 10) + 1) + 1, random.below(2) + 1};
    const Dims shape{positions[0], positions[1], classes};
    const int64_t count = positions[0] * positions[1];
    const DType dtype = random.pick_from(float_types());
    // Late in a distillation the teacher is the student plus a shift and a little noise.
    const Values logits = random.normals(count * classes, random.pick({0.1, 3.0, 10.0}));
    Values near = random.normals(count * classes, random.pick({0.0, 0.01, 3.0}));
    for (size_t i = 0; i < near.size(); ++i) near[i] += logits[i] + 5;
    const Tensor student = floats(logits, shape, dtype, random.placement(shape));
    const Tensor teacher =
        floats(near, shape, random.chance(0.7) ? dtype : DType::kBFloat16, random.placement(shape));
    const Tensor mask =
        ids(random.integers(count, 4), positions, DType::kUInt8, random.placement(positions));
    const Tensor upstream =
        floats(random.normals(count, 1), positions, DType::kFloat32, random.placement(positions));
    const DivergenceOptions options{random.pick({0.0, 1e-4, 0.5, 0.9, 1.0}),
                                    random.pick({1.0, 0.7, 2.0}), mask, Reduction::kNone};
    const Result result = run(student, teacher, options, upstream.input());

    Result expected;
    const Values rows[] = {student.values(), teacher.values()};
    const Values factors = upstream.values();
    const std::vector<int64_t> counts = mask.integers();
    for (int64_t p = 0; p < count; ++p) {
      add_expected({&rows[0][p * classes], classes, options.temperature},
                   {&rows[1][p * classes], classes, options.temperature}, options.beta,
                   counts[p] != 0 ? factors[p] : 0, expected);
      if (counts[p] == 0) expected.loss.back() = 0;
    }
    const double scale = dtype == DType::kFloat64 ? 1e-6 : 1;
    EXPECT_TRUE(is_near(result.loss, expected.loss, 2e-5 * scale, 2e-6 * scale));
    EXPECT_TRUE(is_near(result.grad, expected.grad, ulp(1, dtype) + 2e-5 * scale, 1e-5 * scale));
  }
}

TEST_P(Divergence, TwoHeadsGiveTheDivergenceOfTheirLogits) {
  Random random(19);
  for (int round = 0; round < 24; ++round) {
    SCOPED_TRACE(round);
    const int64_t tokens = random.below(12) + 1;
    const int64_t classes = random.pick<int64_t>({5, 70});
    const ExactHead heads[] = {{random, tokens, classes + 2, 3}, {random, tokens, classes + 1, 6}};
    std::vector<Tensor> tensors;
    const auto model = [&](const ExactHead& head, DType dtype) {
      tensors.push_back(floats(head.hidden, {tokens, head.width}, dtype));
      tensors.push_back(floats(head.weight, {head.classes, head.width}, dtype));
      tensors.push_back(floats(head.bias, {head.classes}, dtype));
      const auto last = tensors.end();
      return ModelHead{last[-3], last[-2], last[-1].input(), random.pick({1.0, 0.5}),
                       random.chance(0.5) ? std::optional(2.0) : std::nullopt};
    };
    const ModelHead student =
        model(heads[0], usable(random.pick({DType::kFloat32, DType::kFloat64})));
    const ModelHead teacher = model(heads[1], random.pick_from(float_types()));
    const std::vector<int64_t> counts = random.integers(tokens, 3);
    const Tensor mask = ids(counts, {tokens}, DType::kUInt8);
    const DivergenceOptions options{kBetas[round % 3], 0.8, mask, Reduction::kMean, 4.0, classes};
    PlainMatmul matmul;
    Tensor loss = empty({});
    Tensor entropy = empty({tokens});
    Tensor grads[] = {empty(student.hidden.shape, student.hidden.dtype),
                      empty(student.weight.shape, student.hidden.dtype),
                      empty(student.bias->shape, student.hidden.dtype)};
    context().set_deferred_checks(random.chance(0.3));
    linear_divergence_with_grad(
        context(), student, teacher, loss, {grads[0], grads[1], grads[2]}, options,
        {.workspace_bytes = random.pick<int64_t>({4000, 1 << 20}), .matmul = &matmul}, 2.0,
        entropy.output());

    Result expected;
    Values entropies;
    double total = 0;
    const Values logits[] = {heads[0].logits(), heads[1].logits()};
    for (int64_t p = 0; p < tokens; ++p) {
      const auto row = [&](int side, const ModelHead& head) {
        return OracleSoftmax(&logits[side][p * heads[side].classes], classes, options.temperature,
                             head.logit_scale, head.softcap.value_or(0));
      };
      const double share = counts[p] != 0 ? 0.25 : 0;
      add_expected(row(0, student), row(1, teacher), options.beta, 2 * share, expected);
      expected.grad.insert(expected.grad.end(), {0, 0});
      total += share * expected.loss.back();
      entropies.push_back(counts[p] != 0 ? row(0, student).entropy() : 0);
    }
    const ExactHead of_head = heads[0].gradients(expected.grad);
    EXPECT_TRUE(is_near(loss.values(), {total}, 2e-5, 2e-6));
    EXPECT_TRUE(all_close(entropy.values(), entropies));
    EXPECT_TRUE(is_near(grads[0].values(), of_head.hidden, 2e-5, 2e-6));
    EXPECT_TRUE(is_near(grads[1].values(), of_head.weight, 2e-5, 2e-6));
    EXPECT_TRUE(is_near(grads[2].values(), of_head.bias, 2e-5, 2e-6));
  }
}

TEST_P(Divergence, MaskedTokensCostNoMatmuls) {
  const Tensor hidden = floats({1, 2, kNaN, kNaN, 3, 4}, {3, 2});
  const Tensor weight = floats({1, 0, 0, 1, 1, 1}, {3, 2});
  const Tensor mask = ids({1, 0, 1}, {3}, DType::kBool);
  Tensor loss = empty({});
  Tensor grad = empty({3, 2});
  PlainMatmul matmul;
  linear_divergence_with_grad(context(), {hidden, weight}, {hidden, weight}, loss,
                              {.linear_weight = grad}, {.mask = mask}, {.matmul = &matmul});
  EXPECT_EQ(matmul.multiplications(), 3 * (2 * 2 * 3));
  EXPECT_EQ(loss.item(), 0);
  EXPECT_TRUE(is_near(grad.values(), Values(6, 0), 0, 1e-6));
}

LK_ON_EVERY_BACKEND(Divergence, divergence);

}  // namespace
}  // namespace logitkit::test
