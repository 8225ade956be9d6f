// The steps for lists of ids on the CPU, where one thread takes a whole row.
#include "rules/id_lists.h"

#include <algorithm>

#include "core/runtime.h"

namespace logitkit::cpu {
namespace {

struct OneLane {
  using Word = unsigned long long;

  int lane = 0;
  int size = 1;

  void sync() const {}
  template <class T>
  T sum(const T& value) const {
    return value;
  }
  template <class T, class Combine>
  T reduce(const T& value, const Combine& /*combine*/) const {
    return value;
  }
  static Word compare_and_swap(Word* word, Word expected, Word desired) {
    const Word held = *word;
    if (held == expected) *word = desired;
    return held;
  }
  static void store_max(Word* word, Word value) { *word = std::max(*word, value); }
};

// A slot costs a cache miss or an exponential, which is as long as moving this many elements.
constexpr int64_t kSlotCost = 64;

}  // namespace

void id_lists(Runtime& runtime, const IdListProblem& problem) {
  runtime.executor.for_each(problem.num_items(), kSlotCost * (problem.num_slots() + 1),
                            [&](int64_t begin, int64_t end, int /*worker*/) {
                              const OneLane lanes;
                              for (int64_t i = begin; i < end; ++i)
                                IdLists(problem, i, lanes).run();
                            });
}

}  // namespace logitkit::cpu
