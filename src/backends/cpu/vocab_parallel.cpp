#include "rules/vocab_parallel.h"
#include "core/runtime.h"

namespace logitkit::cpu {

void merge_slices(Runtime& runtime, const SliceMerge& merge) {
  // What one rank's part of a position costs, counted in tensor elements.
  constexpr int64_t kPartCost = 50;
  runtime.executor.for_each(merge.positions, merge.ranks * kPartCost,
                            [&](int64_t begin, int64_t end, int) {
                              for (int64_t i = begin; i < end; ++i) merge_position(merge, i);
                            });
}

}  // namespace logitkit::cpu
