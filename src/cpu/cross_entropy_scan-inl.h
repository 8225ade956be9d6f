// Cross-entropy's first pass over long rows: their statistics.
#if defined(LOGITKIT_CPU_CROSS_ENTROPY_SCAN_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_CROSS_ENTROPY_SCAN_INL_H_
#undef LOGITKIT_CPU_CROSS_ENTROPY_SCAN_INL_H_
#else
#define LOGITKIT_CPU_CROSS_ENTROPY_SCAN_INL_H_
#endif

#include <cmath>
#include <utility>

#include "cpu/cross_entropy_row-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// Rows of one block. Each row's maximum is found a row early, so that its latency is hidden.
template <class T, class Real>
HWY_NOINLINE void scan_short_rows(const Job<Real>& job, const Tile<Real>& tile, const Run& run,
                                  PanelStats<Real>& stats) {
  const int64_t count = job.problem.num_classes;
  const InStrip rows = along_run(job.problem, job.problem.logits, Problem::kLogits, run);
  const Exp2<Real> exp(job.rules.map.slope_log2);
  const auto max_of = [&](int64_t i) HWY_ATTR {
    const bool counted = i < run.length && tile.counts[run.at + i] == 1;
    return counted ? block_max(rows.from(i).as<T>(), count) : Real{0};
  };
  Real next_max = max_of(0);
  for (int64_t i = 0, p = run.at; i < run.length; ++i, ++p) {
    const Real max = std::exchange(next_max, max_of(i + 1));
    Real rest = 0;
    if (tile.counts[p] == 1) {
      const T* logits = rows.from(i).as<T>();
      const KeptRow<Real> kept = KeptRow<Real>::of(job, tile, p, 0);
      Prefetcher ahead{logits, kPrefetchBytes + count * int64_t{sizeof(T)}, 2};
      // A maximum of -inf makes the sum NaN, as it should for a whole row.
      if (kept.powers == nullptr) {
        rest = block_rest<true>(logits, count, max, exp, ahead);
      } else {
        rest = block_rest<true>(logits, count, max, exp, ahead, kept.powers);
        kept.references[0] = max;
      }
    }
    stats.set(p, {max, rest, 0, 0});
  }
}

// Adds block number `block` of a span. The backlog, if it holds anything, is of type T.
template <class T, class Real>
HWY_NOINLINE void scan_block(const T* keys, int64_t count, int64_t block, const KeptRow<Real>& kept,
                             Backlog<Real>& backlog, Prefetcher& ahead, RowScanner<Real>& scanner) {
  if (kept.powers == nullptr) return scanner.add_block(keys, count, ahead);
  scanner.add_block(keys, count, ahead, kept.powers + block * kBlock,
                    typename Backlog<Real>::template Writer<T>(backlog));
  kept.references[block] = scanner.stats().max;
}

template <class T, class Real>
RowStats<Real> scan_plain_row(const Job<Real>& job, const T* logits, int64_t count,
                              const KeptRow<Real>& kept, Backlog<Real>& backlog) {
  RowScanner<Real> scanner(job.rules.map);
  Prefetcher ahead{logits, kLongestBlock * sizeof(T), 2};
  const Pieces blocks(count, kBlock);
  for (int64_t b = 0; b < blocks.count(); ++b) {
    scan_block(logits + blocks.begin(b), blocks.length(b), b, kept, backlog, ahead, scanner);
  }
  return scanner.stats();
}

template <class Real>
struct SpreadSums {
  Real mass;
  Real gap;
};

// Sums `mass_at(i)`, and the gaps that `add_gap` makes of it, over a block.
template <class Real, class MassAt, class AddGap>
HWY_INLINE SpreadSums<Real> sum_spread(const Real* keys, int64_t count, Real max, Prefetcher& ahead,
                                       const MassAt& mass_at, const AddGap& add_gap) {
  constexpr int64_t kN = kLanes<Real>;
  constexpr int kChains = 4;  // Each sum waits for the one before.
  const auto reference = splat(max);
  Vec<Real> mass[kChains];
  Vec<Real> gap[kChains];
  for (int j = 0; j < kChains; ++j) mass[j] = gap[j] = splat(Real{0});
  const auto add = [&](int chain, Vec<Real> own, int64_t i) HWY_ATTR {
    mass[chain] = mass[chain] + own;
    gap[chain] = add_gap(gap[chain], own, reference - load(keys + i));
  };
  Prefetcher local = ahead;
  int64_t i = 0;
  for (; i + kChains * kN <= count; i += kChains * kN) {
    local.advance<kChains * kN * sizeof(Real)>();
#pragma GCC unroll 4
    for (int j = 0; j < kChains; ++j) add(j, mass_at(i + j * kN), i + j * kN);
  }
  ahead = local;
  for (; i + kN <= count; i += kN) add(0, mass_at(i), i);
  if (i < count) {
    add(1, hn::IfThenElseZero(last_lanes<Real>(count - i), mass_at(count - kN)), count - kN);
  }
  return {sum_of_lanes((mass[0] + mass[1]) + (mass[2] + mass[3])),
          sum_of_lanes((gap[0] + gap[1]) + (gap[2] + gap[3]))};
}

template <class Real>
SpreadSums<Real> block_spread(const Job<Real>& job, const Real* keys, const Real* weights,
                              const Real* probabilities, int64_t count, Real max,
                              Prefetcher& ahead) {
  using V = Vec<Real>;
  if (!job.problem.is_soft()) {
    // Smoothing alone needs no guards and no scaling, unless a logit is infinite or huge.
    const SpreadSums<Real> sums = sum_spread(
        keys, count, max, ahead, [&](int64_t i) HWY_ATTR { return load(weights + i); },
        [](V gap, V mass, V below_max) HWY_ATTR { return hn::MulAdd(mass, below_max, gap); });
    if (std::isfinite(sums.gap))
      return {sums.mass * job.rules.uniform, sums.gap * job.rules.uniform};
  }
  const VectorRules<Real> rules(job.rules);
  return sum_spread(
      keys, count, max, ahead,
      [&](int64_t i)
          HWY_ATTR { return rules.spread_mass(load(weights + i), load(probabilities + i)); },
      [&](V gap, V mass, V below_max) HWY_ATTR { return rules.add_gap(gap, mass, below_max); });
}

template <class Real>
RowStats<Real> scan_staged_row(const Job<Real>& job, const Row& row, int64_t count,
                               const KeptRow<Real>& kept, RowBuffers<Real>& buffers) {
  RowScanner<Real> scanner(job.rules.map);
  Prefetcher logits_ahead = prefetch_strip<Real>(row.logits());
  Prefetcher target_ahead =
      job.problem.is_soft() ? prefetch_strip<Real>(row.target()) : Prefetcher{&buffers};
  const Pieces blocks(count, kBlock);
  for (int64_t b = 0; b < blocks.count(); ++b) {
    const int64_t begin = blocks.begin(b);
    const int64_t length = blocks.length(b);
    const Real* keys = buffers.keys(job, row, begin, length);
    scan_block(keys, length, b, kept, buffers.backlog(), logits_ahead, scanner);
    if (!job.problem.has_spread()) continue;
    const SpreadSums<Real> sums = block_spread(job, keys, buffers.weights(job, row, begin),
                                               buffers.probabilities(job, row, begin, length),
                                               length, scanner.reference(), target_ahead);
    scanner.add_spread(sums.mass, sums.gap);
  }
  return scanner.stats();
}

template <class Real>
void scan_rows(const Job<Real>& job, const Tile<Real>& tile, int64_t begin, int64_t count,
               RowBuffers<Real>& buffers, PanelStats<Real>& stats) {
  const DType dtype = job.problem.logits.dtype;
  const bool plain = has_plain_rows(job);
  if (plain && Pieces(job.problem.num_classes, kBlock).count() == 1) {
    return visit_stored_as<Real>(dtype, [&](auto type) HWY_ATTR {
      for (const Run& run : tile.runs()) scan_short_rows<decltype(type)>(job, tile, run, stats);
    });
  }
  for_each_row(job, tile, begin, [&](const Row& row) HWY_ATTR {
    const int64_t p = row.position();
    if (tile.counts[p] != 1) return stats.set(p, {});
    const KeptRow<Real> kept = KeptRow<Real>::of(job, tile, p, begin);
    if (!plain) return stats.set(p, scan_staged_row(job, row, count, kept, buffers));
    visit_stored_as<Real>(dtype, [&](auto type) HWY_ATTR {
      stats.set(p, scan_plain_row(job, row.logits().as<decltype(type)>(), count, kept,
                                  buffers.backlog()));
    });
  });
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
