// Joins the row statistics of every rank's slice of the vocabulary.
#pragma once

#include <cstdint>

#include "math/cross_entropy.h"

namespace logitkit {

struct SliceMerge {
  DType dtype;
  const void* parts;  // (ranks, kSliceStats, positions).
  void* whole;        // (kSliceStats, positions).
  int64_t ranks;
  int64_t positions;
  double slope;

  // In the order of the ranks, so that all of them get the same bits.
  LK_HOST_DEVICE void run(int64_t position) const {
    RowStats<double> stats{};
    double target_logit = 0;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const auto field = [&](int64_t which) {
        return load_float<double>(parts, dtype,
                                  (rank * kSliceStats + which) * positions + position);
      };
      const RowStats<double> part{field(0), field(1), field(2), field(3)};
      stats = rank == 0 ? part : merge(stats, part, slope);
      target_logit += field(4);
    }
    const double fields[kSliceStats] = {stats.max, stats.rest, stats.mass, stats.gap, target_logit};
    for (int64_t which = 0; which < kSliceStats; ++which) {
      store_float(whole, dtype, which * positions + position, fields[which]);
    }
  }
};

}  // namespace logitkit
