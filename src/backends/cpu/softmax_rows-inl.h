// The softmax family's two passes with vectors along the rows.
#if defined(LOGITKIT_CPU_SOFTMAX_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_SOFTMAX_ROWS_INL_H_
#undef LOGITKIT_CPU_SOFTMAX_ROWS_INL_H_
#else
#define LOGITKIT_CPU_SOFTMAX_ROWS_INL_H_
#endif

#include <algorithm>
#include <numbers>
#include <utility>

#include "backends/cpu/kept_powers-inl.h"
#include "backends/cpu/softmax_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// One worker's scratch memory, and the passes that use it. Powers are kept in the output itself if
// it is dense, where the second pass then finds them in the cache.
template <class Real>
class SoftmaxRowPasses {
 public:
  using Job = SoftmaxJob<Real>;
  using Tile = SoftmaxTile<Real>;

  // The unit in which threads share a row: long enough that merging costs nothing.
  static constexpr int64_t kSpan = 16 * kBlock;

  static int64_t tile_size(int64_t size) {
    return std::clamp<int64_t>(kTileElements / size, 1, kTilePositions);
  }
  static bool can_keep_powers(int64_t size) { return size <= kLongestKeptRow; }
  static int64_t kept_size(const Job& job) {
    return job.tile_size * KeptRow<Real>::size(job.num_classes);
  }
  static bool writes_late(const Job& /*job*/) { return false; }

  void prepare(const Job& /*job*/) {}
  void finish(const Job& /*job*/) {}

  void gather_stats(const Job& job, const Tile& tile, int64_t begin, int64_t count,
                    PanelStats<Real>& stats) {
    stats.clear_spread(tile.size);
    for (const Run& run : tile.runs()) {
      if (is_short_row(job.num_classes)) {
        gather_short_rows(job, tile, run, stats);
        continue;
      }
      for (int64_t i = 0; i < run.length; ++i) {
        stats.set(run.at + i, gather_row(job, LongRow(job, tile, run, i, begin), count));
      }
    }
  }

  void write_elements_of(const Job& job, const Tile& tile, int64_t begin, int64_t count) {
    for (const Run& run : tile.runs()) {
      if (is_short_row(job.num_classes)) {
        write_short_rows(job, tile, run);
        continue;
      }
      for (int64_t i = 0; i < run.length; ++i) {
        write_row(job, tile, LongRow(job, tile, run, i, begin), count);
      }
    }
  }

 private:
  static constexpr int64_t kN = kLanes<Real>;
  // A tile of short rows, with its upstream gradient and its results, stays in the L1 cache.
  static constexpr int64_t kTileElements = 2 * kBlock;
  static_assert(kTileElements >= kLongestBlock);

  // One position's elements, from the start of a span.
  struct LongRow {
    HWY_INLINE LongRow(const Job& job, const Tile& tile, const Run& run, int64_t i, int64_t begin)
        : position(run.at + i),
          input(job.input(tile, begin, 1).row(run, i)),
          upstream(job.upstream(tile, begin, 1).row(run, i)),
          out(job.out(tile, begin, 1).row(run, i)),
          kept(KeptRow<Real>::of(tile.kept, job.num_classes, position, begin)) {
      if (job.keeps_powers && out.is_dense<Real>()) kept.powers = out.as<Real>();
    }

    int64_t position;
    InStrip input;
    InStrip upstream;
    OutStrip out;
    KeptRow<Real> kept;
  };

  // What the second pass reads and writes.
  struct Operands {
    Rows<const Real> values;
    Rows<const Real> g;
    Rows<Real> out;
    int64_t num_rows;
    int64_t count;
  };

  // The sum of `g`, or of its products with `powers` if there are any.
  static HWY_INLINE Real sum(const Real* g, const Real* powers, int64_t count) {
    const auto sum_of = [&](const auto& term) HWY_ATTR {
      auto total = splat(Real{0});
      int64_t i = 0;
      for (; i + 2 * kN <= count; i += 2 * kN) {
        prefetch(g + i, kPrefetchBytes);
        total = total + (term(i) + term(i + kN));
      }
      if (i + kN <= count) total = total + term(std::exchange(i, i + kN));
      if (i < count) {
        total = total + hn::IfThenElseZero(last_lanes<Real>(count - i), term(count - kN));
      }
      return sum_of_lanes(total);
    };
    if (powers == nullptr) return sum_of([=](int64_t i) HWY_ATTR { return load(g + i); });
    return sum_of([=](int64_t i) HWY_ATTR { return load(g + i) * load(powers + i); });
  }

  // Where a run of short rows has its powers, and then its results.
  Rows<Real> results_of(const Patch<void>& out, const Run& run) {
    const OutStrip first = out.row(run, 0);
    if (first.is_dense<Real>()) return {first.as<Real>(), out.position_stride()};
    return {result_ + run.at * out.num_classes, out.num_classes};
  }

  void gather_short_rows(const Job& job, const Tile& tile, const Run& run,
                         PanelStats<Real>& stats) {
    const int64_t size = job.num_classes;
    const Rows<Real> powers =
        job.keeps_powers ? results_of(job.out(tile, 0, size), run) : Rows<Real>{};
    scan_short_rows<Real>(load_rows(job.input(tile, 0, size), run, x_ + run.at * size), run.length,
                          size, nullptr, std::numbers::log2e_v<Real>, stats.max + run.at,
                          stats.sum_exp_others + run.at, powers);
    if (!job.problem.sums_upstream()) return;
    const auto g = load_rows(job.upstream(tile, 0, size), run, g_ + run.at * size);
    for (int64_t i = 0; i < run.length; ++i) {
      stats.mass[run.at + i] = sum(g[i], job.weighs_upstream() ? powers[i] : nullptr, size);
    }
  }

  // The buffers still hold what the first pass put there.
  void write_short_rows(const Job& job, const Tile& tile, const Run& run) {
    const int64_t size = job.num_classes;
    const Patch<void> out = job.out(tile, 0, size);
    const Rows<Real> results = results_of(out, run);
    Operands operands{{results.data, results.pitch}, {}, results, run.length, size};
    if (!job.keeps_powers) {
      operands.values = loaded_rows(job.input(tile, 0, size), run, x_ + run.at * size);
    }
    if (job.problem.sums_upstream()) {
      operands.g = loaded_rows(job.upstream(tile, 0, size), run, g_ + run.at * size);
    }
    map(job.problem.kind, operands, tile, run.at, 1, false);
    if (!out.classes.is_dense<Real>()) store_rows(results.data, out, run, job.stream);
  }

  HWY_NOINLINE RowStats<Real> gather_row(const Job& job, const LongRow& row, int64_t count) {
    RowScanner<Real> scanner(LogitMap<Real>::of(1, 0));
    Prefetcher ahead = prefetch_strip<Real>(row.input, kLongestBlock);
    RowStats<double> summed = RowStats<double>::empty();  // Only its `max` and `mass`.
    const Pieces blocks(count, kBlock);
    for (int64_t block = 0; block < blocks.count(); ++block) {
      const int64_t first = blocks.begin(block);
      const int64_t length = blocks.length(block);
      const Real* x = load_block(row.input.from(first), length, +x_);
      Real* powers = job.keeps_powers ? row.kept.powers + first : result_;
      scanner.look_at(x, length);
      if (job.keeps_powers || job.weighs_upstream()) {
        scanner.add_block(x, length, ahead, powers);
      } else {
        scanner.add_block(x, length, ahead);
      }
      const Real max = scanner.stats().max;
      if (job.keeps_powers) row.kept.references[block] = max;
      if (!job.problem.sums_upstream()) continue;
      if (max > summed.max) summed = {max, 0, rescaled_mass<double>(job.problem, max, summed), 0};
      summed.mass += sum(load_block(row.upstream.from(first), length, +g_),
                         job.weighs_upstream() ? powers : nullptr, length);
    }
    RowStats<Real> stats = scanner.stats();
    stats.mass = static_cast<Real>(summed.mass);
    return stats;
  }

  void write_row(const Job& job, const Tile& tile, const LongRow& row, int64_t count) {
    if (!job.keeps_powers) return write_stretch(job, tile, row, 0, count, 1);
    row.kept.for_each_stretch(count, tile.reference[row.position], 1,
                              [&](int64_t begin, int64_t end, double rescale)
                                  HWY_ATTR { write_stretch(job, tile, row, begin, end, rescale); });
  }

  HWY_NOINLINE void write_stretch(const Job& job, const Tile& tile, const LongRow& row,
                                  int64_t begin, int64_t end, double rescale) {
    const bool takes_logits = job.problem.kind == SoftmaxKind::kLogSoftmax;
    const bool reads_g = job.problem.sums_upstream();
    const bool direct = row.out.template is_dense<Real>();
    const bool needs_no_buffer =
        direct && (!reads_g || row.upstream.template is_dense<Real>()) &&
        (job.keeps_powers || (takes_logits && row.input.template is_dense<Real>()));
    const Pieces blocks(end - begin, needs_no_buffer ? end - begin : kBlock);
    for (int64_t block = 0; block < blocks.count(); ++block) {
      const int64_t first = begin + blocks.begin(block);
      const int64_t length = blocks.length(block);
      const OutStrip out = row.out.from(first);
      const Real* values = job.keeps_powers ? row.kept.powers + first
                                            : load_block(row.input.from(first), length, +x_);
      if (!job.keeps_powers && !takes_logits) {
        values = exponentiate(values, length, tile.reference[row.position]);
      }
      const Real* g = reads_g ? load_block(row.upstream.from(first), length, +g_) : nullptr;
      map(job.problem.kind, {{values}, {g}, {direct ? out.as<Real>() : result_}, 1, length}, tile,
          row.position, rescale, job.stream && direct && !job.keeps_powers);
      if (!direct) store_block(+result_, length, out, job.stream);
    }
  }

  const Real* exponentiate(const Real* x, int64_t count, Real max) {
    const Exp2<Real> exp(std::numbers::log2e_v<Real>);
    const auto reference = splat(max);
    Prefetcher ahead = prefetch_along(x);
    write_elements(+result_, count, false, ahead,
                   [&](int64_t i) HWY_ATTR { return exp(load(x + i) - reference); });
    return result_;
  }

  // The rows are those of the tile from position `first` on.
  static HWY_NOINLINE void map(SoftmaxKind kind, const Operands& given, const Tile& tile,
                               int64_t first, double rescale, bool stream) {
    visit_kind(kind, [&](auto constant) HWY_ATTR {
      const Operands operands = given;
      for (int64_t row = 0; row < operands.num_rows; ++row) {
        const SoftmaxFactors<Real> factors = tile.factors(first + row);
        const auto reference = splat(factors.reference);
        const auto scale = splat(static_cast<Real>(factors.scale * rescale));
        const auto log_sum = splat(factors.log_sum);
        const auto dot = splat(factors.dot);
        const Real* values = operands.values[row];
        const Real* g = operands.g[row];
        write_elements(operands.out[row], operands.count, stream, NoPrefetch(),
                       [&](int64_t i) HWY_ATTR {
                         return softmax_element<decltype(constant)::value>(
                             load(values + i), [&]() HWY_ATTR { return load(g + i); }, reference,
                             scale, log_sum, dot);
                       });
      }
    });
  }

  alignas(kCacheLine) Real x_[kTileElements];
  Real g_[kTileElements];
  Real result_[kTileElements];
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
