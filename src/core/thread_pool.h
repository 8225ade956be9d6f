// The built-in threads. They start on first use, and again in a forked child.
#pragma once

#include <functional>
#include <memory>

namespace logitkit {

// Processors that this process may use, by its affinity mask and its cgroup's quota.
int available_threads();

class ThreadPool {
 public:
  ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  // Calls task(0) on this thread, and task(1) to task(count - 1) on the pool's threads. A task that
  // has not started when task(0) returns is dropped, so the tasks must share one queue of work.
  void run(int count, const std::function<void(int)>& task);

 private:
  class Workers;

  void abandon_if_forked();

  std::unique_ptr<Workers> workers_;
};

}  // namespace logitkit
