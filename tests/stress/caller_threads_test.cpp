// Many threads call the library at once, each with a context of its own.
#include <latch>
#include <thread>
#include <vector>

#include "stress/c_context.h"

namespace logitkit::test {
namespace {

constexpr int kCallers = 4;

// Errors are among them, since each thread must find its own in lk_last_error.
struct Job {
  const COperator* op;
  TrialKind kind;
  uint64_t seed;
  Outcome serial;
};

using CallerThreads = BackendTest;
LK_ON_EVERY_DEVICE(CallerThreads, check_indices);

TEST_P(CallerThreads, MixedOperatorsGiveTheResultsAndErrorsOfSerialCalls) {
  const Backend& backend = GetParam();
  std::vector<Job> jobs;
  const CContext serial(backend, 1);
  const auto add = [&](const COperator& op, TrialKind kind, uint64_t seed) {
    jobs.push_back({&op, kind, seed, serial.run(Trial(op, device(), kind, seed))});
  };
  uint64_t seed = 0;
  for (const COperator* op : operators_of(backend)) {
    add(*op, on_gpu() ? TrialKind::kValid : TrialKind::kValidAndLarge, ++seed);
    ASSERT_EQ(jobs.back().serial.status, LK_OK) << jobs.back().serial.message;
    for (add(*op, TrialKind::kSpoiled, ++seed); jobs.back().serial.status == LK_OK;) {
      jobs.pop_back();
      add(*op, TrialKind::kSpoiled, ++seed);
    }
  }

  // Callers go in pairs, so that equal operators meet as well as different ones.
  std::latch start(kCallers);
  const auto call_all = [&](size_t first) {
    start.arrive_and_wait();
    const CContext own(backend, 2);
    for (size_t i = 0; i < jobs.size(); ++i) {
      const Job& job = jobs[(first + i) % jobs.size()];
      const Trial trial(*job.op, backend.device(), job.kind, job.seed);
      const Outcome outcome = own.run(trial);
      EXPECT_EQ(outcome.message, job.serial.message);
      EXPECT_TRUE(outcome.status != LK_OK || outcome.results == job.serial.results)
          << trial.describe();
    }
  };
  std::vector<std::thread> callers(kCallers);
  for (size_t i = 0; i < kCallers; ++i) {
    callers[i] = std::thread(call_all, i / 2 * 2 * jobs.size() / kCallers);
  }
  for (std::thread& caller : callers) caller.join();
}

}  // namespace
}  // namespace logitkit::test
