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

  // Calls task(0) on this thread, and offers 1 to count - 1 to the pool until that returns. So the
  // tasks must draw from shared work: a thread that wakes late is not waited for.
  void run(int count, const std::function<void(int)>& task);

 private:
  class Crew;

  void abandon_if_forked();

  std::unique_ptr<Crew> crew_;
};

}  // namespace logitkit
