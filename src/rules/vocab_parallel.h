// Merges one position's statistics over the ranks.
#pragma once

#include <cmath>
#include <cstdint>

#include "problems/vocab_parallel.h"
#include "rules/row_stats.h"

namespace logitkit {

// Every rank merges in the order of the ranks, so all of them get the same bits.
LK_HOST_DEVICE void merge_position(const SliceMerge& slices, int64_t position) {
  RowStats<double> stats{};
  double target_logit = 0;
  for (int64_t rank = 0; rank < slices.ranks; ++rank) {
    const auto field = [&](int64_t which) {
      return load_float<double>(slices.parts, slices.dtype,
                                (rank * kSliceStats + which) * slices.positions + position);
    };
    const RowStats<double> part{field(0), field(1), field(2), field(3)};
    stats = rank == 0 ? part : merge(stats, part, slices.slope);
    target_logit += field(4);
  }
  const double fields[kSliceStats] = {stats.max, stats.sum_exp_others, stats.mass, stats.gap,
                                      target_logit};
  for (int64_t which = 0; which < kSliceStats; ++which) {
    store_float(slices.whole, slices.dtype, which * slices.positions + position, fields[which]);
  }
}

}  // namespace logitkit
