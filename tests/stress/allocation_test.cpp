// Every allocation of every operator fails in turn. LeakSanitizer watches the host's heap.
#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <new>
#include <system_error>
#include <thread>

#include "stress/c_context.h"

namespace {

// While `armed`, calls of operator new fail from number `first` to number `last`.
struct HeapFailure {
  std::atomic<bool> armed;
  std::atomic<int64_t> calls;
  int64_t first;
  int64_t last;
} heap_failure;

void fail_if_it_is_time() {
  if (!heap_failure.armed) return;
  const int64_t number = heap_failure.calls++;
  if (number >= heap_failure.first && number <= heap_failure.last) throw std::bad_alloc();
}

}  // namespace

#ifdef __APPLE__
// Apple's linker cannot wrap a symbol, so the operators are replaced.
void* operator new(size_t bytes) {
  fail_if_it_is_time();
  if (void* memory = std::malloc(bytes > 0 ? bytes : 1)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
#else
// The linker sends the library's and the tests' calls of operator new(size_t) here. Unlike a
// replacement, that leaves AddressSanitizer its own.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" void* __real__Znwm(size_t bytes);
extern "C" __attribute__((visibility("default"))) void* __wrap__Znwm(size_t bytes) {
  fail_if_it_is_time();
  return __real__Znwm(bytes);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
#endif

namespace logitkit::test {
namespace {

using ::testing::EndsWith;

// Calls `visit(trial, outcome)` for valid calls of each operator, of which some are large.
template <class Visitor>
void for_each_valid_call(const Backend& backend, int large, int small, const Visitor& visit) {
  for (const COperator* op : operators_of(backend)) {
    for (int seed = 0; seed < large + small && !::testing::Test::HasFailure(); ++seed) {
      Trial trial(*op, backend.device(),
                  seed < large ? TrialKind::kValidAndLarge : TrialKind::kValid, seed);
      SCOPED_TRACE(trial.describe());
      const Outcome expected = CContext(backend, 1).run(trial);
      ASSERT_EQ(expected.status, LK_OK) << expected.message;
      visit(trial, expected);
    }
  }
}

void expect_out_of_memory(const Outcome& outcome) {
  EXPECT_EQ(outcome.status, LK_OUT_OF_MEMORY);
  EXPECT_THAT(outcome.message, EndsWith(": out of memory."));
}

using Allocation = BackendTest;
LK_ON_EVERY_DEVICE(Allocation, cross_entropy);

TEST_P(Allocation, EachFailureOfTheCallersAllocatorIsAnErrorAndTheNextCallWorks) {
  const int large = on_gpu() ? 0 : 2;  // The stand-in takes a second for each.
  int failures = 0;
  for_each_valid_call(GetParam(), large, on_gpu() ? 8 : 3,
                      [&](Trial& trial, const Outcome& expected) {
                        for (int64_t number = 0;; ++number, ++failures) {
                          CContext context(GetParam(), 2);
                          context.fail_allocation(number);
                          const Outcome outcome = context.run(trial);
                          if (!context.has_failed_allocation()) return;
                          expect_out_of_memory(outcome);
                          ASSERT_TRUE(context.repeats(trial, expected));
                        }
                      });
  EXPECT_GT(failures, std::ssize(operators_of(GetParam())));
}

// Returns the number of failures. With `lasting`, even the error's own message finds no memory.
int fail_the_heap(const Backend& backend, Trial& trial, const Outcome& expected, bool lasting) {
  for (int number = 0;; ++number) {
    const CContext context(backend, 3);
    heap_failure.calls = 0;
    heap_failure.first = number;
    heap_failure.last = lasting ? INT64_MAX : number;
    heap_failure.armed = true;
    const lk_status status = trial.run(context.get());
    heap_failure.armed = false;
    if (heap_failure.calls <= number) return number;
    expect_out_of_memory(context.finish(trial, status));
    EXPECT_TRUE(context.repeats(trial, expected));
    if (::testing::Test::HasFailure()) return number;
  }
}

TEST(HostAllocation, EachFailureOfOperatorNewIsAnErrorAndTheNextCallWorks) {
  const Backend cpu = all_backends()[0];
  int failures = 0;
  bool lasting = false;
  for_each_valid_call(cpu, 1, 2, [&](Trial& trial, const Outcome& expected) {
    lasting = !lasting;
    failures += fail_the_heap(cpu, trial, expected, lasting);
  });
  EXPECT_GT(failures, std::ssize(c_operators()));
}

#ifdef __GLIBC__  // No other C library has default attributes for threads.
// While it lives, a new thread asks for a stack that no address space holds.
class NoNewThreads {
 public:
  NoNewThreads() {
    pthread_getattr_default_np(&usual_);
    pthread_attr_t impossible;
    pthread_attr_init(&impossible);
    pthread_attr_setstacksize(&impossible, size_t{1} << 60);
    pthread_setattr_default_np(&impossible);
    pthread_attr_destroy(&impossible);
  }
  NoNewThreads(const NoNewThreads&) = delete;
  NoNewThreads& operator=(const NoNewThreads&) = delete;
  ~NoNewThreads() {
    pthread_setattr_default_np(&usual_);
    pthread_attr_destroy(&usual_);
  }

 private:
  pthread_attr_t usual_{};
};

TEST(HostAllocation, ACallThatCannotStartThreadsDoesAllTheWorkItself) {
  const Backend cpu = all_backends()[0];
  for_each_valid_call(cpu, 1, 0, [&](Trial& trial, const Outcome& expected) {
    const CContext context(cpu, 3);
    {
      const NoNewThreads refusal;
      ASSERT_THROW(std::thread([] {}).join(), std::system_error);
      EXPECT_TRUE(context.repeats(trial, expected));
    }
    EXPECT_TRUE(context.repeats(trial, expected));
  });
}
#endif

}  // namespace
}  // namespace logitkit::test
