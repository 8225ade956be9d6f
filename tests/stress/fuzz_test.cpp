// Whatever a C caller passes gives an answer or a clear error. The environment may set:
//   LOGITKIT_FUZZ_SEEDS     the number of seeds for each operator; a GPU takes a quarter of them
//   LOGITKIT_FUZZ_OPERATOR  the one operator to call. Each trial is then printed before it runs.
#include <cstdlib>
#include <iostream>
#include <regex>
#include <string>

#include "stress/c_context.h"

namespace logitkit::test {
namespace {

constexpr int64_t kQuickSeeds = 240;
// A stand-in takes this many times as long for a trial.
constexpr int64_t kGpuCost = 4;

std::string setting(const char* name, const std::string& otherwise) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets any.
  return value != nullptr ? value : otherwise;
}

TrialKind kind_of(int64_t seed) {
  if (seed % 500 == 499) return TrialKind::kValidAndLarge;
  if (seed % 10 == 0) return TrialKind::kValid;
  return seed % 10 < 3 ? TrialKind::kExtremeSizes : TrialKind::kSpoiled;
}

// Memory, float64, a launcher and the built-in matmul are each device's own.
bool is_comparable(const Outcome& outcome) {
  return outcome.status != LK_OUT_OF_MEMORY && outcome.status != LK_DEVICE_ERROR &&
         outcome.message.find("on Metal") == std::string::npos &&
         outcome.message.find("the matmul cannot multiply") == std::string::npos;
}

void expect_the_cpus_verdict(const Trial& trial, const Outcome& outcome, const CContext& cpu,
                             int64_t seed) {
  if (trial.depends_on_device() || !is_comparable(outcome)) return;
  const Outcome expected = cpu.run(Trial(trial.op(), Device{}, kind_of(seed), seed));
  if (!is_comparable(expected)) return;
  EXPECT_EQ(outcome.status, expected.status);
  // Only on Metal does a view from C have an offset.
  static const std::regex offset(" at offset [0-9]+");
  EXPECT_EQ(std::regex_replace(outcome.message, offset, ""), expected.message);
}

void fuzz(const COperator& op, const Backend& backend, int64_t seeds, bool prints) {
  const CContext context(backend, 2);
  const CContext cpu(all_backends()[0], 1);
  Trial valid(op, backend.device(), TrialKind::kValid, 1);
  const Outcome first = context.run(valid);
  int64_t answers = 0;
  int64_t errors = 0;
  for (int64_t seed = 0; seed < seeds && !::testing::Test::HasFailure(); ++seed) {
    const TrialKind kind = kind_of(seed);
    const Trial trial(op, backend.device(), kind, seed);
    SCOPED_TRACE(trial.describe());
    if (prints) std::cout << trial.describe() << std::endl;
    for (const CContext* each : {&context, &cpu}) {
      ASSERT_EQ(lk_context_set_deferred_checks(each->get(), seed % 3 == 0), LK_OK);
    }
    const Outcome outcome = context.run(trial);
    if (!backend.is_cpu()) expect_the_cpus_verdict(trial, outcome, cpu, seed);
    if (kind == TrialKind::kValid || kind == TrialKind::kValidAndLarge) {
      EXPECT_EQ(outcome.status, LK_OK) << outcome.message;
    } else if (outcome.status == LK_OK) {
      ++answers;
    } else {
      ++errors;
      EXPECT_TRUE(context.repeats(valid, first));
    }
  }
  if (prints) std::cout << answers << " answers, " << errors << " errors" << std::endl;
  if (::testing::Test::HasFailure()) return;
  EXPECT_GT(answers, seeds / 10) << op.name << " seldom got past its checks";
  EXPECT_GT(errors, seeds / 10) << op.name << " was seldom refused";
}

using Fuzz = BackendTest;
LK_ON_EVERY_BACKEND(Fuzz, check_indices);

TEST_P(Fuzz, AnyCallGivesAnAnswerOrAClearErrorAndTheNextCallWorks) {
  const int64_t seeds = std::stoll(setting("LOGITKIT_FUZZ_SEEDS", std::to_string(kQuickSeeds)));
  const std::string only = setting("LOGITKIT_FUZZ_OPERATOR", "");
  int fuzzed = 0;
  for (const COperator* op : operators_of(GetParam())) {
    if (!only.empty() && only != op->name) continue;
    fuzz(*op, GetParam(), on_gpu() ? seeds / kGpuCost : seeds, !only.empty());
    ++fuzzed;
  }
  EXPECT_GT(fuzzed, 0) << "no operator is called " << only;
}

}  // namespace
}  // namespace logitkit::test
