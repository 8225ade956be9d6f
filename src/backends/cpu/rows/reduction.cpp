// Shares a row reduction among threads. The work is cut into tiles of positions and spans of
// classes. Both cuts depend on the shape alone, and spans are merged in order, so the number of
// threads never shows in a result.
#include <algorithm>
#include <new>

#include "backends/cpu/simd/dispatch.h"
#include "backends/cpu/simd/float_mode.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/rows/reduction.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/rows/across_rows-inl.h"
#include "backends/cpu/rows/along_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

// `Passes` is RowPasses or PanelPasses.
template <class Real, class Passes>
class Schedule {
 public:
  Schedule(Runtime& runtime, const Job<Real>& job)
      : runtime_(runtime),
        job_(job),
        op_(job.op),
        spans_(op_.num_classes, Passes::kSpan),
        num_tiles_(op_.num_tiles()) {
    const int64_t positions = std::min(op_.tile_size(), op_.num_positions);
    span_cost_ = kLogitCost * positions * (op_.num_classes + kPositionCost) / spans_.count();
    num_workers_ = std::max(runtime.executor.workers(num_tiles_ * spans_.count(), span_cost_),
                            runtime.executor.workers(num_tiles_, span_cost_ * spans_.count()));
    workers_ = runtime.workspace.take<Worker>(num_workers_);
    for (int i = 0; i < num_workers_; ++i) {
      new (&workers_[i].passes) Passes(job, runtime.workspace);
      if (spans_.count() > 1) workers_[i].merged = runtime.workspace.take<TileStats<double>>(1);
    }
  }

  void run() {
    if (spans_.count() > 1 && num_workers_ > 1 && num_tiles_ < kTilesPerThread * num_workers_) {
      share_rows();
    } else {
      share_tiles();
    }
  }

 private:
  using Tile = RowTile<Real>;

  // With fewer tiles than this for each thread, threads share rows to stay evenly loaded.
  static constexpr int64_t kTilesPerThread = 4;
  // An exponential, counted in the elements that the executor expects to be moved.
  static constexpr int64_t kLogitCost = 2;
  // What a position costs beside its logits, counted in logits.
  static constexpr int64_t kPositionCost = 12;

  struct Worker {
    Passes passes;
    Tile* tiles;  // Two if the stores of one are deferred while the next is scanned.
    TileStats<double>* merged;
  };

  template <class Function>
  void for_each(int64_t count, int64_t cost, const Function& function) {
    runtime_.executor.for_each(count, cost, [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
      const FlushToZero flush;
      for (int64_t i = begin; i < end; ++i) function(i, workers_[worker]);
      workers_[worker].passes.flush();
      if (job_.stream) hwy::FlushStream();
    });
  }

  void equip(const Worker& worker, Tile& tile, const Tile* twin) {
    tile.panel = tile.exps = tile.references = nullptr;
    worker.passes.equip(tile, twin, runtime_.workspace);
  }

  // Merges the statistics of one span into those of the spans before it.
  void merge(int64_t span, const TileStats<Real>& part, Tile& tile, Worker& worker) const {
    const Scan<Real>& scan = *job_.scan;
    if (span == 0) return copy_stats(scan, part, 0, tile.size, *worker.merged);
    scan.merge_tile(part, tile.size, *worker.merged);
    if (span + 1 == spans_.count()) copy_stats(scan, *worker.merged, 0, tile.size, tile.stats);
  }

  // Each thread takes whole tiles, and writes their output while they are still in its cache.
  void share_tiles() {
    const bool alternates = workers_[0].passes.defers_stores();
    for (Worker* worker = workers_; worker < workers_ + num_workers_; ++worker) {
      worker->tiles = runtime_.workspace.take<Tile>(alternates ? 2 : 1);
      equip(*worker, worker->tiles[0], nullptr);
      if (alternates) equip(*worker, worker->tiles[1], &worker->tiles[0]);
    }
    for_each(num_tiles_, span_cost_ * spans_.count(), [&](int64_t t, Worker& worker) HWY_ATTR {
      Tile& tile = worker.tiles[alternates ? t % 2 : 0];
      tile.index = t;
      op_.open(tile);
      worker.passes.open(tile);
      for (int64_t span = 0; span < spans_.count() && job_.scan != nullptr; ++span) {
        worker.passes.scan(tile, spans_.begin(span), spans_.length(span), tile.stats);
        if (spans_.count() > 1) merge(span, tile.stats, tile, worker);
      }
      op_.finish(tile);
      if (job_.write != nullptr) worker.passes.write_later(tile);
    });
  }

  // Threads take spans, first to scan them and then to write them.
  void share_rows() {
    const int64_t spans = spans_.count();
    const FlushToZero flush;
    Tile* tiles = runtime_.workspace.take<Tile>(num_tiles_);
    for (int64_t t = 0; t < num_tiles_; ++t) {
      equip(workers_[0], tiles[t], nullptr);
      tiles[t].index = t;
      op_.open(tiles[t]);
    }
    if (job_.scan != nullptr) {
      auto* parts = runtime_.workspace.take<TileStats<Real>>(num_tiles_ * spans);
      for_each(num_tiles_ * spans, span_cost_, [&](int64_t i, Worker& worker) HWY_ATTR {
        worker.passes.scan(tiles[i / spans], spans_.begin(i % spans), spans_.length(i % spans),
                           parts[i]);
      });
      for (int64_t i = 0; i < num_tiles_ * spans; ++i) {
        merge(i % spans, parts[i], tiles[i / spans], workers_[0]);
      }
    }
    for (int64_t t = 0; t < num_tiles_; ++t) op_.finish(tiles[t]);
    if (job_.write == nullptr) return;
    for_each(num_tiles_ * spans, span_cost_, [&](int64_t i, Worker& worker) HWY_ATTR {
      worker.passes.write(tiles[i / spans], spans_.begin(i % spans), spans_.length(i % spans));
    });
  }

  Runtime& runtime_;
  const Job<Real>& job_;
  const RowOperator<Real>& op_;
  Pieces spans_;
  int64_t num_tiles_;
  int64_t span_cost_;
  int num_workers_;
  Worker* workers_;
};

}  // namespace

template <class Real>
void run_passes(Runtime& runtime, const RowOperator<Real>& op, const Scan<Real>* scan,
                const Write<Real>* write) {
  Job<Real> job{op, scan, write, false};
  // In place, the output's lines are already in the cache.
  job.stream = write != nullptr && !job.is_in_place() &&
               op.num_positions * op.num_classes * dtype_size(op.output.tensor.dtype) >=
                   kSmallestStreamedOutput;
  const Workspace::Scope scope(runtime.workspace);
  if (op.runs_along_rows()) return Schedule<Real, RowPasses<Real>>(runtime, job).run();
  Schedule<Real, PanelPasses<Real>>(runtime, job).run();
}

template void run_passes(Runtime&, const RowOperator<float>&, const Scan<float>*,
                         const Write<float>*);
template void run_passes(Runtime&, const RowOperator<double>&, const Scan<double>*,
                         const Write<double>*);

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
