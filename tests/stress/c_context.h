// A C context whose allocator counts, and fails when it is told to.
#pragma once

#include <cstdint>
#include <string>

#include "logitkit/c_api.h"
#include "stress/trial.h"
#include "support/backend.h"

namespace logitkit::test {

struct Outcome {
  lk_status status;
  std::string message;
  Bytes results;
};

class CContext {
 public:
  CContext(const Backend& backend, int num_threads);
  CContext(const CContext&) = delete;
  CContext& operator=(const CContext&) = delete;
  // Fails the test if any workspace was not given back.
  ~CContext();

  lk_context* get() const { return context_; }
  // Makes the call, and collects its deferred error too. Fails the test if an error is unclear.
  Outcome run(const Trial& trial) const;
  // The same for a call that has just returned `status`.
  Outcome finish(const Trial& trial, lk_status status) const;
  // Whether a valid call succeeds with the results that it had before.
  ::testing::AssertionResult repeats(Trial& trial, const Outcome& before) const;

  // The allocation after the next `count` fails.
  void fail_allocation(int64_t count) { until_failure_ = count; }
  bool has_failed_allocation() const { return until_failure_ < 0; }

 private:
  void* allocate(size_t bytes);

  Allocator allocator_;
  int64_t until_failure_ = INT64_MAX;
  int64_t live_allocations_ = 0;
  lk_context* context_ = nullptr;
};

// Those of c_operators() that the back end has the kernels and the dtypes for.
std::vector<const COperator*> operators_of(const Backend& backend);

}  // namespace logitkit::test
