#include "stress/c_context.h"

#include <algorithm>
#include <cstring>
#include <string_view>

namespace logitkit::test {
namespace {

// Only a size that no tensor of a trial has can ask for more.
constexpr size_t kLargestAllocation = size_t{256} << 20;

void expect_clear(const lk_error& error, const COperator& op) {
  SCOPED_TRACE(error.message);
  const std::string name = error.op;
  const auto is_method = [&](const std::string& start) { return name.starts_with(start); };
  EXPECT_TRUE(name == op.name || std::ranges::any_of(op.methods, is_method));
  EXPECT_THAT(error.message, ::testing::StartsWith(name + ": "));
  EXPECT_NE(error.status, LK_SYSTEM_ERROR);
  EXPECT_TRUE(error.status == LK_OUT_OF_MEMORY || *error.argument != '\0');
}

}  // namespace

CContext::CContext(const Backend& backend, int num_threads) : allocator_(backend.allocator()) {
  lk_context_options options;
  lk_context_options_init(&options, sizeof options);
  options.device = {static_cast<lk_device_type>(backend.type), backend.index};
  options.metal_launcher = launcher_of(backend.device());
  options.simd_target = backend.is_cpu() ? backend.name.c_str() : nullptr;
  options.num_threads = num_threads;
  options.user_data = this;
  options.allocate = [](void* self, size_t bytes) {
    return static_cast<CContext*>(self)->allocate(bytes);
  };
  options.deallocate = [](void* self, void* memory) {
    --static_cast<CContext*>(self)->live_allocations_;
    static_cast<CContext*>(self)->allocator_.deallocate(memory);
  };
  EXPECT_EQ(lk_context_create(&context_, &options), LK_OK);
}

CContext::~CContext() {
  lk_context_destroy(context_);
  EXPECT_EQ(live_allocations_, 0);
}

void* CContext::allocate(size_t bytes) {
  if (until_failure_-- == 0 || bytes > kLargestAllocation) return nullptr;
  ++live_allocations_;
  return allocator_.allocate(bytes);
}

Outcome CContext::run(const Trial& trial) const { return finish(trial, trial.run(context_)); }

Outcome CContext::finish(const Trial& trial, lk_status status) const {
  if (status == LK_OK) status = lk_context_check(context_);
  if (status == LK_OK) return {LK_OK, "", trial.results(true)};
  const lk_error& error = *lk_last_error();
  EXPECT_EQ(error.status, status);
  expect_clear(error, trial.op());
  Outcome outcome{status, error.message, trial.results(false)};
  // A trial of several calls may have deferred an error before it failed.
  static_cast<void>(lk_context_check(context_));
  return outcome;
}

::testing::AssertionResult CContext::repeats(Trial& trial, const Outcome& before) const {
  trial.erase_outputs();
  const Outcome now = run(trial);
  if (now.status == LK_OK && now.results == before.results) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure()
         << (now.status == LK_OK ? "other results" : now.message) << " from " << trial.describe();
}

std::vector<const COperator*> operators_of(const Backend& backend) {
  // A call on empty tensors may end before it needs a kernel, so several are tried.
  constexpr uint64_t kSeeds = 4;
  const CContext context(backend, 1);
  std::vector<const COperator*> available;
  for (const COperator& op : c_operators()) {
    bool is_refused = false;
    for (uint64_t seed = 0; seed < kSeeds && !is_refused && !backend.is_cpu(); ++seed) {
      const Trial trial(op, backend.device(), TrialKind::kValid, seed);
      is_refused = trial.run(context.get()) != LK_OK &&
                   std::strstr(lk_last_error()->message, "is not available on") != nullptr;
    }
    if (!is_refused) available.push_back(&op);
  }
  return available;
}

}  // namespace logitkit::test
