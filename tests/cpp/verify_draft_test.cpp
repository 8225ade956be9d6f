// verify_draft, and the ban on repeated n-grams.
#include <algorithm>
#include <cmath>
#include <set>

#include "rules/philox.h"
#include "support/backend.h"
#include "support/random.h"

namespace logitkit::test {
namespace {

using ::testing::HasSubstr;
using Ids = std::vector<int64_t>;
using Values = std::vector<double>;

class Drafts : public BackendTest {
 protected:
  struct Verdict {
    Ids tokens;
    Ids counts;
  };

  Verdict verify(const Tensor& logits, const Tensor& draft, const SampleOptions& options,
                 const std::optional<ConstView>& probs = {}) {
    Tensor tokens = empty({logits.shape()[0], logits.shape()[1]}, DType::kInt64);
    Tensor counts = empty({logits.shape()[0]}, DType::kInt64);
    verify_draft(context(), logits, draft, tokens, counts, options, probs);
    return {tokens.integers(), counts.integers()};
  }

  Ids draw(const Tensor& logits, const SampleOptions& options) {
    Tensor tokens = empty({logits.shape()[0]}, DType::kInt64);
    sample(context(), logits, tokens, options);
    return tokens.integers();
  }

  std::set<int64_t> banned(const Ids& prompt, const Ids& output, int64_t n, int64_t vocabulary) {
    Tensor probs = empty({vocabulary});
    sampling_probs(context(), floats(Values(vocabulary, 0), {vocabulary}), probs,
                   {.prompt_ids = ids(prompt, {std::ssize(prompt)}),
                    .output_ids = ids(output, {std::ssize(output)}),
                    .no_repeat_ngram_size = n});
    std::set<int64_t> tokens;
    const Values all = probs.values();
    for (int64_t token = 0; token < vocabulary; ++token) {
      if (all[token] == 0) tokens.insert(token);
    }
    return tokens;
  }
};

TEST_P(Drafts, ThePromptAndTheOutputAreOneSequenceOfNGrams) {
  EXPECT_EQ(banned({5, 7}, {5}, 2, 9), std::set<int64_t>{7});
  EXPECT_THAT(message_of<ValueError>([&] { banned({}, {}, -1, 2); }),
              HasSubstr("no_repeat_ngram_size is -1, but must be at least 0"));
  Random random(1);
  for (int round = 0; round < 40; ++round) {
    // -1 is padding anywhere, and the prompt's 30 is a token that has no logit.
    Ids lists[2];
    Ids sequence;
    for (Ids& list : lists) {
      for (int64_t i = random.below(40); i > 0; --i) {
        list.push_back(random.pick<int64_t>({-1, 0, 1, 1, &list == lists ? 30 : 2}));
        if (list.back() >= 0) sequence.push_back(list.back());
      }
    }
    const int64_t n = random.below(5);
    std::set<int64_t> expected;
    for (int64_t j = n - 1; n > 0 && j < std::ssize(sequence); ++j) {
      const auto at = sequence.begin() + j;
      if (*at < 4 && std::equal(at - (n - 1), at, sequence.end() - (n - 1))) expected.insert(*at);
    }
    EXPECT_EQ(banned(lists[0], lists[1], n, 4), expected) << round;
  }
}

TEST_P(Drafts, WithoutProbabilitiesADraftChangesNoToken) {
  constexpr int64_t kRows = 3;
  constexpr int64_t kPlaces = 4;
  Random random(2);
  for (int round = 0; round < 12; ++round) {
    SCOPED_TRACE(round);
    const int64_t vocabulary = random.pick<int64_t>({12, 700});
    const Dims shape{kRows, kPlaces, vocabulary};
    const Tensor logits = floats(random.normals(kRows * kPlaces * vocabulary, 2), shape,
                                 random.pick_from(float_types()), random.placement(shape));
    const Tensor seeds = ids({4, 5, 6}, {kRows});
    const Tensor temperatures = floats({0, 0.7, 2}, {kRows});
    const Tensor prompt = ids(random.integers(8, 12), {8});
    SampleOptions options{.seed = random.chance(0.5) ? PerRow<uint64_t>(9) : seeds.input(),
                          .temperature = temperatures.input(),
                          .top_k = random.pick<int64_t>({0, 5}),
                          .top_p = 0.9,
                          .prompt_ids = prompt};
    if (round % 3 == 1) options.frequency_penalty = 3;
    if (round % 3 == 2) options.no_repeat_ngram_size = round % 2 + 1;

    const Values all = logits.values();
    Ids text(kRows * kPlaces, -1);
    for (int64_t place = 0; place < kPlaces; ++place) {
      Values rows;
      for (int64_t row = 0; row < kRows; ++row) {
        const auto first = all.begin() + (row * kPlaces + place) * vocabulary;
        rows.insert(rows.end(), first, first + vocabulary);
      }
      const Tensor output = ids(text, {kRows, kPlaces});
      SampleOptions step = options;
      step.step = 10 + place;
      step.output_ids = output;
      const Ids tokens = draw(floats(rows, {kRows, vocabulary}), step);
      for (int64_t row = 0; row < kRows; ++row) text[row * kPlaces + place] = tokens[row];
    }
    // Each draft is right up to some place, and there it is wrong or ends.
    Ids draft;
    const Ids right = random.integers(kRows, kPlaces);
    for (int64_t i = 0; i < kRows * kPlaces; ++i) {
      const int64_t place = i % kPlaces;
      const int64_t wrong = random.chance(0.5) ? -1 : (text[i] + 1) % vocabulary;
      if (place < kPlaces - 1) draft.push_back(place == right[i / kPlaces] ? wrong : text[i]);
      if (place > right[i / kPlaces]) text[i] = -1;
    }
    options.step = 10;
    const Verdict verdict = verify(logits, ids(draft, {kRows, kPlaces - 1}), options);
    EXPECT_EQ(verdict.tokens, text);
    EXPECT_EQ(verdict.counts, (Ids{right[0] + 1, right[1] + 1, right[2] + 1}));
  }
}

TEST_P(Drafts, WithProbabilitiesTheTokensFollowTheTarget) {
  // The draft is drawn with the very seed and step that verify it.
  const int64_t rows = on_cuda() ? 600 : 20000;
  const Values p{0.1, 0.4, 0.3, 0.2};
  const Values q{0.6, 0.1, 0, 0.3};
  const auto repeated = [&](const Values& row, bool as_logits, const Dims& shape) {
    Values all;
    for (int64_t i = 0; i < shape[0] * (shape.size() == 3 ? shape[1] : 1); ++i) {
      for (const double value : row) all.push_back(as_logits ? std::log(value) : value);
    }
    return floats(all, shape);
  };
  const SampleOptions options{.seed = 3, .step = 0};
  const Ids draft = draw(repeated(q, true, {rows, 4}), options);
  const Verdict verdict = verify(repeated(p, true, {rows, 2, 4}), ids(draft, {rows, 1}), options,
                                 repeated(q, false, {rows, 1, 4}));
  const auto accepted = static_cast<double>(std::ranges::count(verdict.counts, 2));
  const auto expect_share = [](double count, double of, double share) {
    EXPECT_NEAR(count, of * share, 4 * std::sqrt(of * share * (1 - share)));
  };
  expect_share(accepted, static_cast<double>(rows), 0.1 + 0.1 + 0.2);  // sum(min(p, q))
  for (int64_t token = 0; token < 4; ++token) {
    double counts[2] = {};
    for (int64_t i = 0; i < 2 * rows; ++i) counts[i % 2] += verdict.tokens[i] == token ? 1 : 0;
    expect_share(counts[0], static_cast<double>(rows), p[token]);
    expect_share(counts[1], accepted, p[token]);
  }
}

TEST_P(Drafts, EveryDeviceReplacesARejectedTokenAlike) {
  constexpr int64_t kRows = 4;
  Random random(5);
  for (const int64_t vocabulary : {37, 3001}) {
    for (const int64_t top_k : {0, 7}) {
      const Values target = random.normals(kRows * 2 * vocabulary, 2);
      Values draft_probs = random.normals(kRows * vocabulary, 1);
      for (double& value : draft_probs) value = std::abs(value) / static_cast<double>(vocabulary);
      const Ids draft = random.integers(kRows, vocabulary);
      for (int64_t row = 0; row < kRows; ++row) draft_probs[row * vocabulary + draft[row]] = 1;
      const SampleOptions options{.seed = 1, .step = 2, .top_k = top_k, .top_p = 0.95};
      const Tensor logits = floats(target, {kRows, 2, vocabulary});
      const Tensor probs = floats(draft_probs, {kRows, 1, vocabulary}, DType::kBFloat16);
      const Verdict verdict = verify(logits, ids(draft, {kRows, 1}), options, probs);

      // The definition, from the probabilities that the sampler reports.
      Tensor of_target = empty(logits.shape());
      sampling_probs(context(), logits, of_target, options);
      const Values p = of_target.values();
      const Values q = probs.values();
      for (int64_t row = 0; row < kRows; ++row) {
        if (verdict.counts[row] == 2) continue;
        std::vector<uint64_t> sums{0};
        for (int64_t c = 0; c < vocabulary; ++c) {
          const auto excess =
              static_cast<float>(p[2 * row * vocabulary + c] - q[row * vocabulary + c]);
          sums.push_back(sums.back() + std::llrint(std::max(excess, 0.0F) * 0x1p40));
        }
        const uint64_t bits = philox(1, 2, static_cast<uint64_t>(row) | uint64_t{1} << 62);
        const auto point =
            static_cast<uint64_t>(static_cast<__uint128_t>(bits) * sums.back() >> 64);
        EXPECT_EQ(verdict.tokens[2 * row],
                  std::ranges::upper_bound(sums, point) - sums.begin() - 1);
      }
      EXPECT_GT(std::ranges::count(verdict.counts, 1), 0);
    }
  }
}

TEST_P(Drafts, ATokenThatTheTargetBansIsReplacedEvenIfNothingIsLeftOver) {
  const Verdict verdict = verify(floats({0, -kInf, 0, 0}, {1, 2, 2}), ids({1}, {1, 1}),
                                 {.seed = 0, .step = 0}, floats({1, 1}, {1, 1, 2}));
  EXPECT_EQ(verdict.tokens, (Ids{0, -1}));
}

TEST_P(Drafts, NoDraftProbabilityBringsABannedTokenBack) {
  const Tensor logits = floats({-kInf, 0, -kInf, 0, 0, 0}, {1, 2, 3});
  for (const double q : {-0.5, -kInf, kNaN}) {
    const Tensor probs = floats({q, 0.2, 0.8}, {1, 1, 3});
    for (uint64_t seed = 0; seed < 8; ++seed) {
      EXPECT_EQ(verify(logits, ids({2}, {1, 1}), {.seed = seed, .step = 0}, probs).tokens,
                (Ids{1, -1}));
    }
  }
}

TEST_P(Drafts, BadRowsAreNamedUnlessTheyLiePastTheDraft) {
  const SampleOptions greedy{.temperature = 0.0};
  const Tensor logits = floats({1, 0, 1, 0, 1, 0, 0, kNaN}, {2, 2, 2});
  EXPECT_EQ(verify(logits, ids({0, -1}, {2, 1}), greedy).tokens, (Ids{0, 0, 0, -1}));
  const Tensor draft = ids({0, 1}, {2, 1});
  EXPECT_THAT(message_of<ValueError>([&] { verify(logits, draft, greedy); }),
              HasSubstr("verify_draft: logits[1, 1, 1] is NaN"));
  const Verdict flagged =
      verify(logits, draft, {.on_invalid = OnInvalid::kFlag, .temperature = 0.0});
  EXPECT_EQ(flagged.tokens, (Ids{0, 0, -1, -1}));
  EXPECT_EQ(flagged.counts, (Ids{2, 0}));

  const Tensor sound = floats({1, 0, 1, 0, 1, 0, 0, 1}, {2, 2, 2});
  EXPECT_THAT(message_of<IndexError>([&] {
                verify(sound, ids({0, 2}, {2, 1}), greedy);
              }),
              HasSubstr("draft_ids[1, 0] is 2, outside the vocabulary [0, 2)"));
  EXPECT_THAT(message_of<ValueError>([&] {
                verify(sound, draft, {.top_p = floats({1, 2}, {2}).input()});
              }),
              HasSubstr("top_p[1] is 2"));
  EXPECT_THAT(message_of<ValueError>([&] {
                verify(sound, ids({0, 0, 0, 0}, {2, 2}), greedy);
              }),
              HasSubstr("(..., K + 1, V)"));
  // The token on trial is always checked, and the others when one of them replaces it.
  const Tensor certain = floats({0, -kInf, 0, 0}, {1, 2, 2});
  const auto with_probs = [&](const Values& probs) {
    return message_of<ValueError>([&] {
      verify(certain, ids({1}, {1, 1}), {}, floats(probs, {1, 1, 2}));
    });
  };
  EXPECT_THAT(with_probs({0, -2}), HasSubstr("draft_probs[0, 0, 1] is -2, but must be in [0, 1]"));
  EXPECT_THAT(with_probs({kNaN, 1}), HasSubstr("draft_probs[0, 0, 0] is"));
}

TEST_P(Drafts, APlaceWithNoTokenLeftIsAnErrorOnlyIfItIsReached) {
  const Tensor logits = floats({1, 0, 1, 0}, {1, 2, 2});
  const Tensor allowed = ids({1, 1, 0, 0}, {1, 2, 2}, DType::kBool);
  const SampleOptions options{.temperature = 0.0, .allowed = allowed};
  EXPECT_EQ(verify(logits, ids({1}, {1, 1}), options).tokens, (Ids{0, -1}));
  EXPECT_THAT(message_of<ValueError>([&] {
                verify(logits, ids({0}, {1, 1}), options);
              }),
              HasSubstr("in row [0, 1] of logits every token is -inf or banned"));
}

LK_ON_EVERY_BACKEND(Drafts, finish_drafts);

}  // namespace
}  // namespace logitkit::test
