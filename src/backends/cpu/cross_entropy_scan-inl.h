// Cross-entropy's first pass along rows: their statistics.
#if defined(LOGITKIT_CPU_CROSS_ENTROPY_SCAN_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_CROSS_ENTROPY_SCAN_INL_H_
#undef LOGITKIT_CPU_CROSS_ENTROPY_SCAN_INL_H_
#else
#define LOGITKIT_CPU_CROSS_ENTROPY_SCAN_INL_H_
#endif

#include <cmath>

#include "backends/cpu/cross_entropy_row-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// Adds block number `block` of a span, which the scanner has looked at. `chore()` is called for
// every four vectors. The backlog, if it holds anything, is of type T.
template <bool kSpread, class T, class Real, class Chore>
HWY_NOINLINE void scan_block(const T* keys, int64_t count, int64_t block, const KeptRow<Real>& kept,
                             Backlog<Real>& backlog, Prefetcher& ahead, RowScanner<Real>& scanner,
                             Chore& chore) {
  Chore own = chore;  // So that it can stay in registers.
  if (kept.powers == nullptr) {
    scanner.add_block(keys, count, ahead, kDiscard, own);
  } else {
    typename Backlog<Real>::template Writer<T, kSpread> writer(backlog);
    scanner.add_block(
        keys, count, ahead,
        kept.powers + block * kBlock, [&]() HWY_ATTR __attribute__((always_inline)) {
          own();
          writer();
        });
    kept.references[block] = scanner.stats().max;
  }
  chore = own;
}

template <class T, class Real>
RowStats<Real> scan_plain_row(const LossJob<Real>& job, const T* logits, int64_t count,
                              const KeptRow<Real>& kept, Backlog<Real>& backlog) {
  RowScanner<Real> scanner(job.rules.map);
  Prefetcher ahead{logits, kLongestBlock * sizeof(T), 2};
  NoChore none;
  const Pieces blocks(count, kBlock);
  for (int64_t b = 0; b < blocks.count(); ++b) {
    const T* keys = logits + blocks.begin(b);
    scanner.look_at(keys, blocks.length(b));
    scan_block<false>(keys, blocks.length(b), b, kept, backlog, ahead, scanner, none);
  }
  return scanner.stats();
}

template <class Real>
struct SpreadSums {
  Real mass;
  Real gap;
};

// Sums a block's weights, and their products with reference - key, as a chore of its exponentials:
// memory would idle during a loop of its own. An infinite or huge key makes the gap infinite or
// NaN.
template <class Real>
class SmoothingSums {
 public:
  HWY_INLINE SmoothingSums(const Real* keys, const Real* weights, Real reference)
      : mass_(splat(Real{0})),
        gap_(splat(Real{0})),
        keys_(keys),
        weights_(weights),
        reference_(reference) {}

  HWY_INLINE void operator()() {
    const auto low = load_pair(weights_ + done_);
    const auto high = load_pair(weights_ + done_ + 2 * kN);
    mass_ = mass_ + ((low.first + low.second) + (high.first + high.second));
    auto gap = low.first * below(done_);
    gap = hn::MulAdd(low.second, below(done_ + kN), gap);
    gap = hn::MulAdd(high.first, below(done_ + 2 * kN), gap);
    gap_ = gap_ + hn::MulAdd(high.second, below(done_ + 3 * kN), gap);
    done_ += 4 * kN;
  }

  HWY_INLINE SpreadSums<Real> finish(int64_t count) {
    for (; done_ + kN <= count; done_ += kN) add(load(weights_ + done_), done_);
    if (done_ < count) {
      add(hn::IfThenElseZero(last_lanes<Real>(count - done_), load(weights_ + count - kN)),
          count - kN);
    }
    return {sum_of_lanes(mass_), sum_of_lanes(gap_)};
  }

 private:
  static constexpr int64_t kN = kLanes<Real>;

  HWY_INLINE Vec<Real> below(int64_t i) const { return splat(reference_) - load(keys_ + i); }

  HWY_INLINE void add(Vec<Real> weight, int64_t i) {
    mass_ = mass_ + weight;
    gap_ = hn::MulAdd(weight, below(i), gap_);
  }

  Vec<Real> mass_;
  Vec<Real> gap_;
  const Real* keys_;
  const Real* weights_;
  int64_t done_ = 0;
  Real reference_;
};

// RowStats' `mass` and `gap` for any spread target and any keys. A mass of 0 silences its key.
template <class Real>
SpreadSums<Real> block_spread(const LossJob<Real>& job, const Real* keys, const Real* weights,
                              const Real* probabilities, int64_t count, Real max,
                              Prefetcher& ahead) {
  const VectorRules<Real> rules(job.rules);
  const auto mass_at = [&](int64_t i) HWY_ATTR {
    return rules.spread_mass(load(weights + i), load(probabilities + i));
  };
  constexpr int64_t kN = kLanes<Real>;
  constexpr int kChains = 4;  // Each sum waits for the one before.
  const auto scaled_max = rules.scaled(splat(max));
  Vec<Real> mass[kChains];
  Vec<Real> gap[kChains];
  for (int j = 0; j < kChains; ++j) mass[j] = gap[j] = splat(Real{0});
  const auto add = [&](int chain, Vec<Real> own, int64_t i) HWY_ATTR {
    mass[chain] = mass[chain] + own;
    gap[chain] = rules.add_gap(gap[chain], own, scaled_max, load(keys + i));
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
RowStats<Real> scan_staged_row(const LossJob<Real>& job, const Row& row, int64_t count,
                               const KeptRow<Real>& kept, RowBuffers<Real>& buffers) {
  RowScanner<Real> scanner(job.rules.map);
  const bool soft = job.problem.is_soft();
  Prefetcher logits_ahead = prefetch_strip<Real>(row.logits(), kLongestBlock);
  Prefetcher target_ahead =
      soft ? prefetch_strip<Real>(row.target(), kLongestBlock) : Prefetcher{&buffers};
  const Pieces blocks(count, kBlock);
  for (int64_t b = 0; b < blocks.count(); ++b) {
    const int64_t begin = blocks.begin(b);
    const int64_t length = blocks.length(b);
    const Real* keys = buffers.keys(job, row, begin, length);
    const Real* weights = buffers.weights(job, row, begin);
    scanner.look_at(keys, length);
    if (job.problem.has_spread() && !soft) {
      SmoothingSums<Real> smoothing(keys, weights, scanner.reference());
      scan_block<true>(keys, length, b, kept, buffers.backlog(), logits_ahead, scanner, smoothing);
      if (const SpreadSums<Real> sums = smoothing.finish(length); std::isfinite(sums.gap)) {
        scanner.add_spread(sums.mass * job.rules.uniform,
                           sums.gap * job.rules.uniform * job.rules.map.gap_scale);
        continue;
      }
    } else {
      NoChore none;
      scan_block<true>(keys, length, b, kept, buffers.backlog(), logits_ahead, scanner, none);
      if (!soft) continue;
    }
    const SpreadSums<Real> sums =
        block_spread(job, keys, weights, buffers.probabilities(job, row, begin, length), length,
                     scanner.reference(), target_ahead);
    scanner.add_spread(sums.mass, sums.gap);
  }
  return scanner.stats();
}

template <class Real>
void scan_short_tile(const LossJob<Real>& job, const LossTile<Real>& tile,
                     PanelStats<Real>& stats) {
  const int64_t size = job.num_classes;
  visit_stored_as<Real>(job.problem.logits.dtype, [&](auto type) HWY_ATTR {
    using T = decltype(type);
    for (const Run& run : tile.runs()) {
      const InStrip rows = along_run(job.problem, job.problem.logits, Problem::kLogits, run);
      scan_short_rows<T>(
          {rows.as<T>(), rows.stride}, run.length, size, tile.counts + run.at,
          job.rules.map.slope_log2, stats.max + run.at, stats.sum_exp_others + run.at,
          {KeptRow<Real>::of(tile.kept, size, run.at, 0).powers, KeptRow<Real>::size(size)});
    }
  });
  stats.clear_spread(tile.size);
  for (int64_t p = 0; p < tile.size && job.keeps_powers; ++p) {
    KeptRow<Real>::of(tile.kept, size, p, 0).references[0] = stats.max[p];
  }
}

template <class Real>
void scan_rows(const LossJob<Real>& job, const LossTile<Real>& tile, int64_t begin, int64_t count,
               RowBuffers<Real>& buffers, PanelStats<Real>& stats) {
  const bool plain = has_plain_rows(job);
  if (plain && is_short_row(job.num_classes)) return scan_short_tile(job, tile, stats);
  for_each_row(job, tile, begin, [&](const Row& row) HWY_ATTR {
    const int64_t p = row.position();
    if (tile.counts[p] != 1) return stats.set(p, {});
    const auto kept = KeptRow<Real>::of(tile.kept, job.num_classes, p, begin);
    if (!plain) return stats.set(p, scan_staged_row(job, row, count, kept, buffers));
    visit_stored_as<Real>(job.problem.logits.dtype, [&](auto type) HWY_ATTR {
      stats.set(p, scan_plain_row(job, row.logits().as<decltype(type)>(), count, kept,
                                  buffers.backlog()));
    });
  });
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
