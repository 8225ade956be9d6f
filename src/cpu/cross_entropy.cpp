// Cross-entropy on the CPU: cuts the work into tiles of positions and spans of classes, and shares
// them among threads. Both cuts depend on the shape alone, and parts are combined in order, so the
// number of threads never shows in a result.
#include "cpu/cross_entropy.h"

#include <numeric>
#include <utility>

#include "cpu/dispatch.h"
#include "cpu/flush_to_zero.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/cross_entropy.cpp"
#include <hwy/foreach_target.h>

#include "cpu/cross_entropy_panels-inl.h"
#include "cpu/cross_entropy_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

// With fewer tiles than this for each thread, threads share rows to stay evenly loaded.
constexpr int64_t kTilesPerThread = 4;
// What a position costs beside its logits, counted in logits.
constexpr int64_t kPositionCost = 12;

template <class Real, class Passes>
class Schedule {
 public:
  Schedule(Runtime& runtime, const Job<Real>& job)
      : runtime_(runtime), job_(job), spans_(job.problem.num_classes, Passes::kSpan) {
    job_.tile_size = Passes::tile_size(job.problem.num_classes);
    job_.keeps_powers = job.problem.grad.data != nullptr && job.problem.stats_in == nullptr &&
                        job.problem.target_grad.data == nullptr && !job.rules.map.has_cap() &&
                        Passes::can_keep_powers(job.problem.num_classes);
    num_tiles_ = ceil_div(job.problem.positions.count, job_.tile_size);
    const int64_t positions = std::min(job_.tile_size, job.problem.positions.count);
    span_cost_ = positions * (job.problem.num_classes + kPositionCost) / spans_.count();
    totals_ = runtime.workspace.take<LossTotals>(num_tiles_);
    num_workers_ = std::max(runtime.executor.workers(num_tiles_ * spans_.count(), span_cost_),
                            runtime.executor.workers(num_tiles_, span_cost_ * spans_.count()));
    workers_ = runtime.workspace.take<Worker>(num_workers_);
    for (int i = 0; i < num_workers_; ++i) workers_[i].passes.prepare(job_);
  }

  LossTotals run() {
    Problem& problem = job_.problem;
    const LossTotals tallied = problem.needs_tally() ? tally() : LossTotals{};
    if (problem.wants_grads()) job_.gradient_scale = problem.gradient_scale(tallied.weight);
    if (tallied.bad_ids > 0 && problem.guards_logits()) problem.grad.data = nullptr;
    if (spans_.count() > 1 && num_workers_ > 1 && num_tiles_ < kTilesPerThread * num_workers_) {
      share_rows();
    } else {
      share_tiles();
    }
    return sum_totals();
  }

 private:
  struct Worker {
    Tile<Real> tile;
    Passes passes;
    Real* spare_kept;  // The last tile's powers, which its gradient may still be written from.
    RowStats<double> merged[kPanelPositions];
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

  LossTotals sum_totals() const {
    return std::accumulate(totals_, totals_ + num_tiles_, LossTotals{});
  }

  LossTotals tally() {
    for_each(num_tiles_, std::min(job_.tile_size, span_cost_),
             [&](int64_t t, Worker& worker)
                 HWY_ATTR { totals_[t] = open_tile(job_, t, worker.tile); });
    return sum_totals();
  }

  // Merges what `stats_of(span)` returns into `tile.stats`.
  template <class StatsOf>
  void merge_spans(Tile<Real>& tile, Worker& worker, const StatsOf& stats_of) const {
    for (int64_t span = 0; span < spans_.count(); ++span) {
      const PanelStats<Real>& part = stats_of(span);
      for (int64_t p = 0; p < tile.size; ++p) {
        const auto stats = part.at(p).template as<double>();
        worker.merged[p] =
            span == 0 ? stats : merge<double>(worker.merged[p], stats, job_.rules.map.slope);
      }
    }
    for (int64_t p = 0; p < tile.size; ++p) tile.stats.set(p, worker.merged[p].template as<Real>());
  }

  void gather_stats(const Tile<Real>& tile, int64_t span, Worker& worker, PanelStats<Real>& stats) {
    worker.passes.gather_stats(job_, tile, spans_.begin(span), spans_.length(span), stats);
  }

  void write_gradients(const Tile<Real>& tile, int64_t span, Worker& worker) {
    worker.passes.write_gradients(job_, tile, spans_.begin(span), spans_.length(span));
  }

  // A tile's gradient is written while its logits are still in the cache.
  void share_tiles() {
    for (int i = 0; i < num_workers_; ++i) {
      workers_[i].tile.kept = take_kept();
      workers_[i].spare_kept = job_.stream ? take_kept() : workers_[i].tile.kept;
    }
    for_each(num_tiles_, span_cost_ * spans_.count(), [&](int64_t t, Worker& worker) HWY_ATTR {
      Tile<Real>& tile = worker.tile;
      std::swap(tile.kept, worker.spare_kept);
      totals_[t] = open_tile(job_, t, tile);
      if (job_.problem.stats_in != nullptr) {
        load_saved_stats(job_.problem, tile);
      } else if (spans_.count() == 1) {
        gather_stats(tile, 0, worker, tile.stats);
      } else {
        merge_spans(tile, worker, [&](int64_t span) HWY_ATTR -> const PanelStats<Real>& {
          gather_stats(tile, span, worker, tile.stats);
          return tile.stats;
        });
      }
      totals_[t].loss = finish_tile(job_, tile);
      if (!job_.problem.wants_grads()) return;
      for (int64_t span = 0; span < spans_.count(); ++span) write_gradients(tile, span, worker);
    });
  }

  void share_rows() {
    const int64_t spans = spans_.count();
    auto* tiles = runtime_.workspace.take<Tile<Real>>(num_tiles_);
    const FlushToZero flush;
    for (int64_t t = 0; t < num_tiles_; ++t) {
      totals_[t] = open_tile(job_, t, tiles[t]);
      tiles[t].kept = take_kept();
    }
    if (job_.problem.stats_in != nullptr) {
      for (int64_t t = 0; t < num_tiles_; ++t) load_saved_stats(job_.problem, tiles[t]);
    } else {
      auto* parts = runtime_.workspace.take<PanelStats<Real>>(num_tiles_ * spans);
      for_each(num_tiles_ * spans, span_cost_, [&](int64_t i, Worker& worker) HWY_ATTR {
        gather_stats(tiles[i / spans], i % spans, worker, parts[i]);
      });
      for (int64_t t = 0; t < num_tiles_; ++t) {
        merge_spans(tiles[t], workers_[0], [&](int64_t span) -> const PanelStats<Real>& {
          return parts[t * spans + span];
        });
      }
    }
    for (int64_t t = 0; t < num_tiles_; ++t) totals_[t].loss = finish_tile(job_, tiles[t]);
    if (!job_.problem.wants_grads()) return;
    for_each(num_tiles_ * spans, span_cost_, [&](int64_t i, Worker& worker) HWY_ATTR {
      write_gradients(tiles[i / spans], i % spans, worker);
    });
  }

  Runtime& runtime_;
  Job<Real> job_;
  Pieces spans_;
  int64_t num_tiles_;
  int64_t span_cost_;
  LossTotals* totals_;
  int num_workers_;
  Worker* workers_;
};

template <class Real>
LossTotals run_positions(Runtime& runtime, const Problem& problem) {
  Job<Real> job{.problem = problem, .rules = CrossEntropyRules<Real>::of(problem)};
  if (const auto& weight = problem.weight; weight.data != nullptr) {
    job.weights =
        load_block({weight.data, weight.dtype, 0, weight.class_stride}, problem.vocab_size(),
                   runtime.workspace.take<Real>(problem.vocab_size())) +
        problem.slice.start;
  }
  const int64_t bytes =
      problem.positions.count * problem.num_classes * dtype_size(problem.logits.dtype);
  job.stream = problem.wants_grads() && !problem.in_place() && bytes >= kSmallestStreamedOutput;
  if (problem.classes_are_inner && problem.num_classes >= kShortestRow) {
    return Schedule<Real, RowPasses<Real>>(runtime, job).run();
  }
  return Schedule<Real, PanelPasses<Real>>(runtime, job).run();
}

}  // namespace

LossTotals cross_entropy_totals(Runtime& runtime, const Problem& problem) {
  return problem.logits.dtype == DType::kFloat64 ? run_positions<double>(runtime, problem)
                                                 : run_positions<float>(runtime, problem);
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {

void cross_entropy(Runtime& runtime, const CrossEntropyProblem& problem) {
  LossTotals totals{};
  if (problem.positions.count > 0) {
    totals = LK_SIMD_KERNEL(runtime.simd_target, cross_entropy_totals)(runtime, problem);
  }
  if (problem.reduces_loss()) {
    store_float(problem.loss.data, problem.loss.dtype, 0,
                problem.reduced_loss(totals.loss, totals.weight));
  }
}

}  // namespace logitkit::cpu
#endif
