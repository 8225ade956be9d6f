// A parallel for, on the built-in thread pool or on threads that the caller provides.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>

#include "core/thread_pool.h"
#include "logitkit/context.h"

namespace logitkit {

class Executor {
 public:
  using Body = std::function<void(int64_t begin, int64_t end, int worker)>;

  explicit Executor(ParallelFor host_threads) : host_threads_(std::move(host_threads)) {}

  int num_threads() const { return num_threads_; }
  void set_num_threads(int num_threads) { num_threads_ = num_threads; }
  // An empty function selects the built-in thread pool.
  void set_host_threads(ParallelFor host_threads) { host_threads_ = std::move(host_threads); }

  // How many workers `for_each` uses, to size their scratch memory.
  int workers(int64_t count, int64_t item_cost) const;

  // Calls `body(begin, end, worker)` on disjoint ranges that cover [0, count). `item_cost` is about
  // the number of tensor elements that one item touches. The ranges vary from run to run, so no
  // result may depend on where they begin. `body` must not throw.
  template <class Function>
  void for_each(int64_t count, int64_t item_cost, const Function& body) {
    const int sharing = workers(count, item_cost);
    if (sharing > 1) {
      share(count, item_cost, sharing, std::cref(body));
    } else if (count > 0) {
      body(int64_t{0}, count, 0);
    }
  }

 private:
  void share(int64_t count, int64_t item_cost, int workers, const Body& body);

  int num_threads_ = 1;
  ParallelFor host_threads_;
  ThreadPool pool_;
};

}  // namespace logitkit
