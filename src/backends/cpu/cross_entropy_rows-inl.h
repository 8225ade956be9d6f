// Cross-entropy's second pass along rows, which writes their gradients, and the two together.
#if defined(LOGITKIT_CPU_CROSS_ENTROPY_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_CROSS_ENTROPY_ROWS_INL_H_
#undef LOGITKIT_CPU_CROSS_ENTROPY_ROWS_INL_H_
#else
#define LOGITKIT_CPU_CROSS_ENTROPY_ROWS_INL_H_
#endif

#include <algorithm>
#include <cmath>
#include <optional>

#include "backends/cpu/cross_entropy_scan-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// One worker's scratch memory, and the passes that use it. Vectors run along the classes.
template <class Real>
class RowPasses {
 public:
  using Job = LossJob<Real>;

  // The unit in which threads share a row: long enough that merging costs nothing.
  static constexpr int64_t kSpan = 32 * kBlock;

  // A tile stays in the L2 cache between the two passes.
  static int64_t tile_size(int64_t num_classes) {
    return std::clamp<int64_t>(16384 / num_classes, 1, kTilePositions);
  }

  static bool can_keep_powers(int64_t num_classes) { return num_classes <= kLongestKeptRow; }

  // Whether gradients go through the backlog. Staged rows are scanned as Reals, and the scan can
  // only write its own type.
  static bool writes_late(const LossJob<Real>& job) {
    const Problem& problem = job.problem;
    return job.stream && (has_plain_rows(job) || problem.logits.dtype == dtype_of<Real>());
  }

  static int64_t kept_size(const LossJob<Real>& job) {
    return job.tile_size * KeptRow<Real>::size(job.problem.num_classes);
  }

  void prepare(const LossJob<Real>& job) { buffers_.prepare(job); }

  void gather_stats(const LossJob<Real>& job, const LossTile<Real>& tile, int64_t begin,
                    int64_t count, PanelStats<Real>& stats) {
    scan_rows(job, tile, begin, count, buffers_, stats);
  }

  void write_elements_of(const LossJob<Real>& job, const LossTile<Real>& tile, int64_t begin,
                         int64_t count) {
    if (begin == 0) finish(job);  // The next tile will overwrite the powers that it still reads.
    if (is_short_row(job.num_classes) && has_plain_rows(job) && job.problem.grad.stride == 1) {
      return visit_stored_as<Real>(job.problem.logits.dtype, [&](auto type) HWY_ATTR {
        for (const Run& run : tile.runs()) write_short_rows<decltype(type)>(job, tile, run);
      });
    }
    for_each_row(job, tile, begin, [&](const Row& row) HWY_ATTR {
      if (job.problem.target_grad.data != nullptr) write_target_gradient(job, tile, row, count);
      if (job.problem.grad.data != nullptr) write_gradient(job, tile, row, count);
    });
  }

  // Writes whatever `write_elements_of` has left for later.
  void finish(const LossJob<Real>& job) {
    if (!writes_late(job)) return;
    if (!has_plain_rows(job)) return buffers_.backlog().template finish<Real, true>();
    visit_stored_as<Real>(job.problem.logits.dtype, [&](auto type) HWY_ATTR {
      buffers_.backlog().template finish<decltype(type), false>();
    });
  }

 private:
  using Factors = typename VectorRules<Real>::Factors;

  void write_gradient(const LossJob<Real>& job, const LossTile<Real>& tile, const Row& row,
                      int64_t count) {
    const int64_t p = row.position();
    const OutStrip grad = row.grad();
    if (tile.counts[p] == 0) return fill(job, grad, count, 0);
    if (std::isnan(tile.exp_factor[p])) return fill(job, grad, count, not_a_number<Real>());
    if (job.keeps_powers) {
      scale_kept_powers(job, tile, row, count);
    } else if (has_plain_rows(job) && grad.stride == 1) {
      plain_gradient(job, tile, row, count);
    } else {
      staged_gradient(job, tile, row, count);
    }
    if (const int64_t c = tile.ids[p] - row.first_class(); c >= 0 && c < count) {
      store_float(grad.data, grad.dtype, grad.from(c).offset, tile.at_target[p]);
    }
  }

  // write_gradient for plain rows of one block, with little to do for each.
  template <class T>
  static HWY_NOINLINE void write_short_rows(const LossJob<Real>& job, const LossTile<Real>& tile,
                                            const Run& run) {
    const Problem& problem = job.problem;
    const int64_t size = job.num_classes;
    const bool stream = job.stream;
    const InStrip in = along_run(problem, problem.logits, Problem::kLogits, run);
    const OutStrip out = along_run(problem, problem.grad, Problem::kGrad, run);
    const Exp2<Real> exp(job.rules.map.slope_log2);
    for (int64_t i = 0, p = run.at; i < run.length; ++i, ++p) {
      const T* logits = in.from(i).as<T>();
      T* grad = out.from(i).as<T>();
      if (tile.counts[p] == 0 || std::isnan(tile.exp_factor[p])) {
        std::fill_n(grad, size, narrow<T>(tile.counts[p] == 0 ? 0 : not_a_number<Real>()));
        continue;
      }
      const auto factor = splat(tile.exp_factor[p]);
      if (const Real* powers = KeptRow<Real>::of(tile.kept, size, p, 0).powers) {
        write_elements(grad, size, stream, stream ? prefetch_along(powers) : prefetch_along(grad),
                       [=](int64_t c) HWY_ATTR { return factor * load(powers + c); });
      } else {
        const auto max = splat(tile.stats.max[p]);
        write_elements(grad, size, stream, prefetch_along(logits),
                       [=](int64_t c) HWY_ATTR { return factor * exp(load(logits + c) - max); });
      }
      if (tile.ids[p] >= 0) grad[tile.ids[p]] = narrow<T>(tile.at_target[p]);
    }
  }

  // Calls `visit(begin, length)` for blocks of [first, end). They begin where the output's cache
  // lines do, so that whole lines are streamed.
  template <class Visitor>
  static HWY_INLINE void for_each_block(const OutStrip& out, int64_t first, int64_t end,
                                        const Visitor& visit) {
    const int64_t size = dtype_size(out.dtype);
    const uintptr_t address = reinterpret_cast<uintptr_t>(out.data) + out.from(first).offset * size;
    const auto early = static_cast<int64_t>(address % kCacheLine) / size;
    const Pieces blocks(end - first + early, kBlock);
    for (int64_t b = 0; b < blocks.count(); ++b) {
      const int64_t skipped = b == 0 ? early : 0;
      visit(first - early + blocks.begin(b) + skipped, blocks.length(b) - skipped);
    }
  }

  // Writes a block. Only a dense output of type Real takes it without a buffer in between.
  template <class Ahead, class Produce>
  HWY_INLINE void write_block(const LossJob<Real>& job, const OutStrip& out, int64_t count,
                              Ahead&& ahead, const Produce& produce) {
    const bool direct = out.is_dense<Real>();
    write_elements(direct ? out.as<Real>() : buffers_.result(), count, direct && job.stream, ahead,
                   produce);
    if (!direct) store_block(buffers_.result(), count, out, job.stream);
  }

  void fill(const LossJob<Real>& job, const OutStrip& grad, int64_t count, Real value) {
    std::fill_n(buffers_.result(), std::min(count, kLongestBlock), value);
    for_each_block(grad, 0, count, [&](int64_t begin, int64_t length) HWY_ATTR {
      store_block(buffers_.result(), length, grad.from(begin), job.stream);
    });
  }

  // A row's spread masses as a Scaling, if they are linear in one dense array.
  static std::optional<Scaling<Real>> scaling_of(const LossJob<Real>& job, const Row& row,
                                                 const Real* powers, Real upstream) {
    const Real uniform = upstream * job.rules.uniform;
    if (job.problem.is_soft()) {
      if (job.weights != nullptr || !row.target().is_dense<Real>()) return {};
      return Scaling<Real>{powers, row.target().as<Real>(), 0, upstream * job.rules.kept, uniform};
    }
    if (job.weights == nullptr) return Scaling<Real>{powers, powers, 0, 0, uniform};
    return Scaling<Real>{powers, job.weights + row.first_class(), 0, uniform, 0};
  }

  void scale_kept_powers(const LossJob<Real>& job, const LossTile<Real>& tile, const Row& row,
                         int64_t count) {
    const int64_t p = row.position();
    const auto kept = KeptRow<Real>::of(tile.kept, job.num_classes, p, row.first_class());
    std::optional<Scaling<Real>> scaling = scaling_of(job, row, kept.powers, tile.upstream[p]);
    kept.for_each_stretch(
        count, tile.stats.max[p], job.rules.map.slope,
        [&](int64_t begin, int64_t end, double rescale) HWY_ATTR {
          const auto factor = static_cast<Real>(tile.exp_factor[p] * rescale);
          if (!scaling || job.problem.grad.stride != 1) {
            return scale_staged(job, row, kept.powers, begin, end, factor, tile.upstream[p]);
          }
          scaling->factor = factor;
          visit_stored_as<Real>(job.problem.logits.dtype, [&](auto type) HWY_ATTR {
            scale(job, scaling->from(begin), row.grad().from(begin).as<decltype(type)>(),
                  end - begin, tile.ids[p] - row.first_class() - begin);
          });
        });
  }

  template <bool kSpread, class T>
  static HWY_NOINLINE void scale_now(const Scaling<Real>& given, T* grad, int64_t count,
                                     bool stream) {
    const Scaling<Real> scaling = given;
    write_elements(grad, count, stream, NoPrefetch(),
                   [&](int64_t i) HWY_ATTR { return scaling.template at<kSpread>(i); });
  }

  // Leaves most of a streamed gradient to the backlog: all but its ragged edges, and the granule
  // with the `target`, which the caller is about to overwrite.
  template <class T>
  void scale(const LossJob<Real>& job, const Scaling<Real>& scaling, T* grad, int64_t count,
             int64_t target) {
    constexpr int64_t kGranule = Backlog<Real>::kGranule;
    Backlog<Real>& backlog = buffers_.backlog();
    const auto write = has_plain_rows(job) ? scale_now<false, T> : scale_now<true, T>;
    if (count < kBlock || !writes_late(job) || !backlog.has_room_for(2)) {
      return write(scaling, grad, count, job.stream);
    }
    const auto now = [&](int64_t begin, int64_t end) HWY_ATTR {
      if (begin < end) write(scaling.from(begin), grad + begin, end - begin, false);
    };
    const auto later = [&](int64_t begin, int64_t end) HWY_ATTR {
      backlog.add(scaling.from(begin), grad + begin, end - begin);
    };
    // An edge is either empty or at least a vector long.
    const auto unaligned =
        static_cast<int64_t>(-reinterpret_cast<uintptr_t>(grad) % kCacheLine / sizeof(T));
    const int64_t first = unaligned == 0 ? 0 : unaligned + kShortestRow;
    const int64_t ragged = (count - first) % kGranule;
    const int64_t end = count - ragged - (ragged > 0 && ragged < kShortestRow ? kGranule : 0);
    const bool inside = target >= first && target < end;
    const int64_t hole = inside ? target - (target - first) % kGranule : end;
    now(0, first);
    later(first, hole);
    if (inside) now(hole, hole + kGranule);
    if (inside) later(hole + kGranule, end);
    now(end, count);
  }

  void scale_staged(const LossJob<Real>& job, const Row& row, const Real* powers, int64_t first,
                    int64_t end, Real factor, Real upstream) {
    const VectorRules<Real> rules(job.rules);
    const Factors factors{splat(Real{0}), splat(factor), splat(upstream)};
    for_each_block(row.grad(), first, end, [&](int64_t begin, int64_t length) HWY_ATTR {
      const Real* weights = buffers_.weights(job, row, begin);
      const Real* probabilities = buffers_.probabilities(job, row, begin, length);
      write_block(job, row.grad().from(begin), length, NoPrefetch(), [=](int64_t i) HWY_ATTR {
        const auto mass = rules.spread_mass(load(weights + i), load(probabilities + i));
        return rules.gradient_from_power(load(powers + begin + i), mass, factors);
      });
    });
  }

  static void plain_gradient(const LossJob<Real>& job, const LossTile<Real>& tile, const Row& row,
                             int64_t count) {
    visit_stored_as<Real>(job.problem.logits.dtype, [&](auto type) HWY_ATTR {
      using T = decltype(type);
      const Exp2<Real> exp(job.rules.map.slope_log2);
      const auto max = splat(tile.stats.max[row.position()]);
      const auto factor = splat(tile.exp_factor[row.position()]);
      const T* logits = row.logits().as<T>();
      Prefetcher ahead = prefetch_along(logits);
      write_elements(row.grad().as<T>(), count, job.stream, ahead,
                     [=](int64_t i) HWY_ATTR { return factor * exp(load(logits + i) - max); });
    });
  }

  void staged_gradient(const LossJob<Real>& job, const LossTile<Real>& tile, const Row& row,
                       int64_t count) {
    const int64_t p = row.position();
    const VectorRules<Real> rules(job.rules);
    const Factors factors{splat(tile.stats.max[p]), splat(tile.exp_factor[p]),
                          splat(tile.upstream[p])};
    Prefetcher ahead = prefetch_strip<Real>(row.logits(), kLongestBlock);
    for_each_block(row.grad(), 0, count, [&](int64_t begin, int64_t length) HWY_ATTR {
      const Real* logits = buffers_.logits(row, begin, length);
      const Real* weights = buffers_.weights(job, row, begin);
      const Real* probabilities = buffers_.probabilities(job, row, begin, length);
      write_block(job, row.grad().from(begin), length, ahead, [=](int64_t i) HWY_ATTR {
        const auto mass = rules.spread_mass(load(weights + i), load(probabilities + i));
        return rules.gradient(load(logits + i), mass, factors);
      });
    });
  }

  void write_target_gradient(const LossJob<Real>& job, const LossTile<Real>& tile, const Row& row,
                             int64_t count) {
    const CrossEntropyRules<Real> rules = job.rules;
    const Real max = tile.stats.max[row.position()];
    const Real log_sum = tile.log_sum[row.position()];
    const Real upstream = tile.upstream[row.position()];
    for_each_block(row.target_grad(), 0, count, [&](int64_t begin, int64_t length) HWY_ATTR {
      const Real* keys = buffers_.keys(job, row, begin, length);
      const Real* weights = buffers_.weights(job, row, begin);
      Real* result = buffers_.result();
      for (int64_t i = 0; i < length; ++i) {
        result[i] = rules.target_gradient(max, log_sum, keys[i], weights[i], upstream);
      }
      store_block(result, length, row.target_grad().from(begin), job.stream);
    });
  }

  RowBuffers<Real> buffers_;
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
