#include "core/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <fstream>
#include <limits>
#include <mutex>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "core/layout.h"

namespace logitkit {
namespace {

// Waking a sleeping thread costs about this much, so spinning for as long at most doubles the cost.
constexpr std::chrono::microseconds kSpinTime{100};

std::atomic<int> forks{0};

int fork_count() {
  static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  static_cast<void>(registered);
  return forks.load(std::memory_order_relaxed);
}

template <class Condition>
bool spin_until(const Condition& holds) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

// The quota of one cgroup folder, version 2 or 1, in whole processors.
int64_t folder_quota(const std::string& folder) {
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? ceil_div(quota, period) : std::numeric_limits<int>::max();
}

// The tightest quota on this process's cgroups and their parents.
int cgroup_quota() {
  int64_t quota = std::numeric_limits<int>::max();
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool unified = line.starts_with("0::");
    if (!unified && line.find("cpu,") == std::string::npos &&
        line.find("cpu:") == std::string::npos) {
      continue;
    }
    const std::string root = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
    std::string folder = root + line.substr(std::min(line.find('/'), line.size()));
    for (; folder.size() >= root.size(); folder.resize(folder.rfind('/'))) {
      quota = std::min(quota, folder_quota(folder));
    }
  }
  return static_cast<int>(quota);
}

}  // namespace

int available_threads() {
  static const int quota = cgroup_quota();
  int processors = static_cast<int>(std::thread::hardware_concurrency());
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) processors = CPU_COUNT(&allowed);
#endif
  return std::max(1, std::min(processors, quota));
}

class ThreadPool::Workers {
 public:
  Workers() = default;
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;

  ~Workers() {
    announce([&] { stopping_ = true; });
    for (std::thread& thread : threads_) thread.join();
  }

  bool from_parent_process() const { return forks_at_start_ != fork_count(); }

  void run(int count, const std::function<void(int)>& task) {
    start_threads(count - 1);
    announce([&] {
      task_ = &task;
      unclaimed_tasks_ = count - 1;
    });
    task(0);
    std::unique_lock lock(mutex_);
    unclaimed_tasks_ = 0;
    lock.unlock();
    const auto idle = [&] { return working_ == 0; };
    if (spin_until(idle)) return;
    lock.lock();
    finished_.wait(lock, idle);
  }

 private:
  template <class Change>
  void announce(const Change& change) {
    {
      const std::lock_guard lock(mutex_);
      change();
      ++round_;
    }
    started_.notify_all();
  }

  void start_threads(int count) {
    try {
      while (static_cast<int>(threads_.size()) < count) threads_.emplace_back([this] { work(); });
    } catch (const std::system_error&) {
      // The system refused another thread, so those that exist share the work.
    }
  }

  void work() {
    for (uint64_t seen = 0;;) {
      const auto has_new_round = [&] { return round_ != seen; };
      spin_until(has_new_round);
      std::unique_lock lock(mutex_);
      started_.wait(lock, has_new_round);
      if (stopping_) return;
      seen = round_;
      if (unclaimed_tasks_ == 0) continue;
      const int index = unclaimed_tasks_--;
      const auto& task = *task_;
      ++working_;
      lock.unlock();
      task(index);
      lock.lock();
      if (--working_ == 0) finished_.notify_one();
    }
  }

  const int forks_at_start_ = fork_count();
  std::vector<std::thread> threads_;
  std::mutex mutex_;
  std::condition_variable started_;
  std::condition_variable finished_;
  // Written under the mutex; atomic so that they can be watched without it.
  std::atomic<uint64_t> round_{0};
  std::atomic<int> working_{0};
  const std::function<void(int)>* task_ = nullptr;
  int unclaimed_tasks_ = 0;
  bool stopping_ = false;
};

ThreadPool::ThreadPool() = default;

ThreadPool::~ThreadPool() { abandon_if_forked(); }

// A child has none of its parent's threads, and their mutex may be locked for ever, so the parent's
// workers can be neither used nor destroyed.
void ThreadPool::abandon_if_forked() {
  // NOLINTNEXTLINE(bugprone-unused-return-value)
  if (workers_ && workers_->from_parent_process()) static_cast<void>(workers_.release());
}

void ThreadPool::run(int count, const std::function<void(int)>& task) {
  abandon_if_forked();
  if (!workers_) workers_ = std::make_unique<Workers>();
  workers_->run(count, task);
}

}  // namespace logitkit
