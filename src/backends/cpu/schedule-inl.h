// Shares an operator along rows among threads. The work is cut into tiles of positions and spans of
// classes. Both cuts depend on the shape alone, and parts are combined in order, so the number of
// threads never shows in a result.
#if defined(LOGITKIT_CPU_SCHEDULE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_SCHEDULE_INL_H_
#undef LOGITKIT_CPU_SCHEDULE_INL_H_
#else
#define LOGITKIT_CPU_SCHEDULE_INL_H_
#endif

#include <algorithm>
#include <numbers>
#include <utility>

#include "backends/cpu/panel_stats-inl.h"
#include "backends/cpu/simd/float_mode.h"
#include "core/runtime.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// What every tile of one call shares. An operator's job adds its own facts.
struct RowsJob {
  int64_t num_positions;
  int64_t num_classes;
  int64_t tile_size;
  double slope;
  bool writes_elements;
  bool stream;
  // Whether the first pass keeps its exponentials, so that the second only has to scale them.
  bool keeps_powers;

  int64_t num_tiles() const { return ceil_div(num_positions, tile_size); }
};

template <class Real>
struct RowsTile : TilePositions {
  PanelStats<Real> stats;
  Real* kept;  // Workspace for the exponentials of long rows.
};

// How the passes that work on panels are cut.
struct PanelCuts {
  static constexpr int64_t kSpan = kPanelSpan;

  static int64_t tile_size(int64_t /*num_classes*/) { return kTilePositions; }

  // The powers stay in the worker's own panel, so it must hold whole rows.
  static bool can_keep_powers(int64_t num_classes) {
    return Pieces(num_classes, kSpan).count() == 1;
  }
  static int64_t kept_size(const RowsJob& /*job*/) { return 0; }
  static bool writes_late(const RowsJob& /*job*/) { return false; }
  static void finish(const RowsJob& /*job*/) {}
};

// `Passes` is one worker's scratch memory, with `gather_stats` and `write_elements_of` for a span
// of a tile. Its `Job` does the work for each position: `open` a tile, which says whether its
// statistics are still to be gathered, give the `merger` of two parts, and `finish` the tile.
template <class Real, class Passes>
class Schedule {
 public:
  using Job = typename Passes::Job;
  using Tile = typename Job::Tile;

  Schedule(Runtime& runtime, const Job& job)
      : runtime_(runtime),
        job_(job),
        spans_(job.num_classes, Passes::kSpan),
        num_tiles_(job.num_tiles()) {
    const int64_t positions = std::min(job.tile_size, job.num_positions);
    span_cost_ = kLogitCost * positions * (job.num_classes + kPositionCost) / spans_.count();
    num_workers_ = std::max(runtime.executor.workers(num_tiles_ * spans_.count(), span_cost_),
                            runtime.executor.workers(num_tiles_, span_cost_ * spans_.count()));
    workers_ = runtime.workspace.take<Worker>(num_workers_);
    for (int i = 0; i < num_workers_; ++i) workers_[i].passes.prepare(job);
  }

  // Opens every tile, and reads none of its rows.
  void open_tiles() {
    for_each(num_tiles_, std::min(job_.tile_size, span_cost_),
             [&](int64_t t, Worker& worker) HWY_ATTR { job_.open(t, worker.tile); });
  }

  void run() {
    if (spans_.count() > 1 && num_workers_ > 1 && num_tiles_ < kTilesPerThread * num_workers_) {
      share_rows();
    } else {
      share_tiles();
    }
  }

 private:
  // With fewer tiles than this for each thread, threads share rows to stay evenly loaded.
  static constexpr int64_t kTilesPerThread = 4;
  // An exponential, counted in the elements that the executor expects to be moved.
  static constexpr int64_t kLogitCost = 2;
  // What a position costs beside its logits, counted in logits.
  static constexpr int64_t kPositionCost = 12;

  struct Worker {
    Tile tile;
    Passes passes;
    Real* spare_kept;  // The last tile's powers, which its results may still be written from.
    PanelStats<double> merged;
  };

  template <class Function>
  void for_each(int64_t count, int64_t cost, const Function& function) {
    runtime_.executor.for_each(count, cost, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
      const FlushToZero flush;
      for (int64_t i = begin; i < end; ++i) function(i, workers_[worker]);
      workers_[worker].passes.finish(job_);
      if (job_.stream) hwy::FlushStream();
    });
  }

  Real* take_kept() {
    return job_.keeps_powers ? runtime_.workspace.take<Real>(Passes::kept_size(job_)) : nullptr;
  }

  HWY_NOINLINE void merge_span(const PanelStats<Real>& HWY_RESTRICT part, int64_t size,
                               PanelStats<double>& HWY_RESTRICT total) const {
    const auto parts = [&](int64_t p) {
      return TwoParts<double>::of(total.at(p), part.at(p).template as<double>());
    };
    alignas(kCacheLine) double decay[kTilePositions];
    store(splat(0.0), decay + (size - 1) / kLanes<double> * kLanes<double>);
    for (int64_t p = 0; p < size; ++p) decay[p] = -parts(p).drop();
    const Exp2<double> exp(job_.slope * std::numbers::log2e);
    for (int64_t p = 0; p < size; p += kLanes<double>) store(exp(load(decay + p)), decay + p);
    const auto merge = job_.merger();
    for (int64_t p = 0; p < size; ++p) total.set(p, merge(parts(p), decay[p]));
  }

  // Merges what `stats_of(span)` returns into `tile.stats`.
  template <class StatsOf>
  void merge_spans(Tile& tile, PanelStats<double>& total, const StatsOf& stats_of) const {
    const int64_t size = tile.size;
    const PanelStats<Real>& first = stats_of(0);
    for (int64_t p = 0; p < size; ++p) total.set(p, first.at(p).template as<double>());
    for (int64_t span = 1; span < spans_.count(); ++span) merge_span(stats_of(span), size, total);
    for (int64_t p = 0; p < size; ++p) tile.stats.set(p, total.at(p).template as<Real>());
  }

  void gather_stats(const Tile& tile, int64_t span, Worker& worker, PanelStats<Real>& stats) {
    worker.passes.gather_stats(job_, tile, spans_.begin(span), spans_.length(span), stats);
  }

  void write(const Tile& tile, int64_t span, Worker& worker) {
    worker.passes.write_elements_of(job_, tile, spans_.begin(span), spans_.length(span));
  }

  // A tile's results are written while its logits are still in the cache.
  void share_tiles() {
    for (int i = 0; i < num_workers_; ++i) {
      workers_[i].tile.kept = take_kept();
      workers_[i].spare_kept = Passes::writes_late(job_) ? take_kept() : workers_[i].tile.kept;
    }
    for_each(num_tiles_, span_cost_ * spans_.count(), [&](int64_t t, Worker& worker) HWY_ATTR {
      Tile& tile = worker.tile;
      std::swap(tile.kept, worker.spare_kept);
      const bool scans = job_.open(t, tile);
      if (scans && spans_.count() == 1) {
        gather_stats(tile, 0, worker, tile.stats);
      } else if (scans) {
        merge_spans(tile, worker.merged, [&](int64_t span) HWY_ATTR -> const PanelStats<Real>& {
          gather_stats(tile, span, worker, tile.stats);
          return tile.stats;
        });
      }
      job_.finish(t, tile);
      if (!job_.writes_elements) return;
      for (int64_t span = 0; span < spans_.count(); ++span) write(tile, span, worker);
    });
  }

  void share_rows() {
    const int64_t spans = spans_.count();
    auto* tiles = runtime_.workspace.take<Tile>(num_tiles_);
    const FlushToZero flush;
    bool scans = false;
    for (int64_t t = 0; t < num_tiles_; ++t) {
      scans = job_.open(t, tiles[t]);
      tiles[t].kept = take_kept();
    }
    if (scans) {
      auto* parts = runtime_.workspace.take<PanelStats<Real>>(num_tiles_ * spans);
      for_each(num_tiles_ * spans, span_cost_, [&](int64_t i, Worker& worker) HWY_ATTR {
        gather_stats(tiles[i / spans], i % spans, worker, parts[i]);
      });
      for (int64_t t = 0; t < num_tiles_; ++t) {
        merge_spans(tiles[t], workers_[0].merged, [&](int64_t span) -> const PanelStats<Real>& {
          return parts[t * spans + span];
        });
      }
    }
    for (int64_t t = 0; t < num_tiles_; ++t) job_.finish(t, tiles[t]);
    if (!job_.writes_elements) return;
    for_each(num_tiles_ * spans, span_cost_, [&](int64_t i, Worker& worker) HWY_ATTR {
      write(tiles[i / spans], i % spans, worker);
    });
  }

  Runtime& runtime_;
  const Job& job_;
  Pieces spans_;
  int64_t num_tiles_;
  int64_t span_cost_;
  int num_workers_;
  Worker* workers_;
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
