#include "core/executor.h"

#include <algorithm>
#include <atomic>

#include "core/layout.h"

namespace logitkit {
namespace {

// For fewer elements than this, handing work to another thread costs more than doing it.
constexpr int64_t kSmallestShare = 1 << 15;

int64_t smallest_range(int64_t item_cost) {
  return ceil_div(kSmallestShare, std::max<int64_t>(item_cost, 1));
}

}  // namespace

int Executor::workers(int64_t count, int64_t item_cost) const {
  return static_cast<int>(std::clamp<int64_t>(count / smallest_range(item_cost), 1, num_threads_));
}

void Executor::share(int64_t count, int64_t item_cost, int workers, const Body& body) {
  const int64_t smallest = ceil_div(smallest_range(item_cost), 2);
  std::atomic<int64_t> next{0};
  // Ranges start long, which suits prefetching, and shrink so that the workers finish together.
  const auto drain = [&](int worker) {
    for (int64_t begin = next.load(); begin < count;) {
      const int64_t length = std::max(smallest, (count - begin) / (int64_t{2} * workers));
      const int64_t end = std::min(count, begin + length);
      if (!next.compare_exchange_weak(begin, end)) continue;
      body(begin, end, worker);
      begin = next.load();
    }
  };
  if (host_threads_) {
    host_threads_(workers, std::cref(drain));
  } else {
    pool_.run(workers, std::cref(drain));
  }
}

}  // namespace logitkit
