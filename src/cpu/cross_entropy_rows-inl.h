// Cross-entropy's second pass over long rows, which writes their gradients, and the two together.
#if defined(LOGITKIT_CPU_CROSS_ENTROPY_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_CROSS_ENTROPY_ROWS_INL_H_
#undef LOGITKIT_CPU_CROSS_ENTROPY_ROWS_INL_H_
#else
#define LOGITKIT_CPU_CROSS_ENTROPY_ROWS_INL_H_
#endif

#include <algorithm>
#include <cmath>

#include "cpu/cross_entropy_scan-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// One worker's scratch memory, and the passes that use it. Vectors run along the classes.
template <class Real>
class RowPasses {
 public:
  // The unit in which threads share a row: long enough that merging costs nothing.
  static constexpr int64_t kSpan = 32 * kBlock;

  // A tile stays in the L2 cache between the two passes.
  static int64_t tile_size(int64_t num_classes) {
    return std::clamp<int64_t>(16384 / num_classes, 1, kPanelPositions);
  }

  // A longer row's powers would not stay in any cache.
  static bool can_keep_powers(int64_t num_classes) { return num_classes <= int64_t{1} << 19; }

  static int64_t kept_size(const Job<Real>& job) {
    return job.tile_size * KeptRow<Real>::size(job.problem.num_classes);
  }

  void prepare(const Job<Real>& job) { buffers_.prepare(job); }

  void gather_stats(const Job<Real>& job, const Tile<Real>& tile, int64_t begin, int64_t count,
                    PanelStats<Real>& stats) {
    scan_rows(job, tile, begin, count, buffers_, stats);
  }

  void write_gradients(const Job<Real>& job, const Tile<Real>& tile, int64_t begin, int64_t count) {
    if (begin == 0) finish(job);  // The next tile will overwrite the powers that it still reads.
    for_each_row(job, tile, begin, [&](const Row& row) HWY_ATTR {
      if (job.problem.target_grad.data != nullptr) write_target_gradient(job, tile, row, count);
      if (job.problem.grad.data != nullptr) write_gradient(job, tile, row, count);
    });
  }

  // Writes whatever `write_gradients` has left for later.
  void finish(const Job<Real>& job) {
    if (!job.stream) return;
    visit_stored_as<Real>(job.problem.logits.dtype, [&](auto type) HWY_ATTR {
      buffers_.backlog().template finish<decltype(type)>();
    });
  }

 private:
  using Factors = typename VectorRules<Real>::Factors;

  void write_gradient(const Job<Real>& job, const Tile<Real>& tile, const Row& row, int64_t count) {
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
  template <class Produce>
  HWY_INLINE void write_block(const Job<Real>& job, const OutStrip& out, int64_t count,
                              Prefetcher& ahead, const Produce& produce) {
    const bool direct = out.dtype == dtype_of<Real>() && out.stride == 1;
    write_elements(direct ? out.as<Real>() : buffers_.result(), count, direct && job.stream, ahead,
                   produce);
    if (!direct) store_block(buffers_.result(), count, out, job.stream);
  }

  void fill(const Job<Real>& job, const OutStrip& grad, int64_t count, Real value) {
    std::fill_n(buffers_.result(), std::min(count, kLongestBlock), value);
    for_each_block(grad, 0, count, [&](int64_t begin, int64_t length) HWY_ATTR {
      store_block(buffers_.result(), length, grad.from(begin), job.stream);
    });
  }

  void scale_kept_powers(const Job<Real>& job, const Tile<Real>& tile, const Row& row,
                         int64_t count) {
    const int64_t p = row.position();
    const KeptRow<Real> kept = KeptRow<Real>::of(job, tile, p, row.first_class());
    const Pieces blocks(count, kBlock);
    // The reference changes only where the maximum rose, so most blocks share one factor.
    for (int64_t first = 0, last = 0; first < blocks.count(); first = ++last) {
      const Real reference = kept.references[first];
      while (last + 1 < blocks.count() && kept.references[last + 1] == reference) ++last;
      const double below_max = static_cast<double>(reference) - tile.stats.max[p];
      const double rescale = below_max == 0 ? 1 : std::exp(job.rules.map.slope * below_max);
      const auto factor = static_cast<Real>(tile.exp_factor[p] * rescale);
      const int64_t begin = blocks.begin(first);
      const int64_t end = blocks.begin(last) + blocks.length(last);
      if (!has_plain_rows(job) || job.problem.grad.class_stride != 1) {
        scale_staged(job, row, kept.powers, begin, end, factor, tile.upstream[p]);
      } else {
        visit_stored_as<Real>(job.problem.logits.dtype, [&](auto type) HWY_ATTR {
          scale_plain(kept.powers + begin, row.grad().from(begin).as<decltype(type)>(), end - begin,
                      factor, job.stream, tile.ids[p] - row.first_class() - begin);
        });
      }
    }
  }

  template <class T>
  static HWY_NOINLINE void scale_now(const Real* powers, T* grad, int64_t count, Real factor,
                                     bool stream) {
    const auto scale = splat(factor);
    Prefetcher idle{powers};
    write_elements(grad, count, stream, idle,
                   [=](int64_t i) HWY_ATTR { return scale * load(powers + i); });
  }

  // Leaves most of a streamed gradient to the backlog: all but its ragged edges, and the granule
  // with the `target`, which the caller is about to overwrite.
  template <class T>
  void scale_plain(const Real* powers, T* grad, int64_t count, Real factor, bool stream,
                   int64_t target) {
    constexpr int64_t kGranule = Backlog<Real>::kGranule;
    Backlog<Real>& backlog = buffers_.backlog();
    if (!stream || count < kBlock || !backlog.has_room_for(2)) {
      return scale_now(powers, grad, count, factor, stream);
    }
    const auto now = [&](int64_t begin, int64_t end) HWY_ATTR {
      if (begin < end) scale_now(powers + begin, grad + begin, end - begin, factor, false);
    };
    const auto later = [&](int64_t begin, int64_t end) {
      backlog.add(powers + begin, grad + begin, end - begin, factor);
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

  void scale_staged(const Job<Real>& job, const Row& row, const Real* powers, int64_t first,
                    int64_t end, Real factor, Real upstream) {
    const VectorRules<Real> rules(job.rules);
    const Factors factors{splat(Real{0}), splat(factor), splat(upstream)};
    Prefetcher idle{powers};
    for_each_block(row.grad(), first, end, [&](int64_t begin, int64_t length) HWY_ATTR {
      const Real* weights = buffers_.weights(job, row, begin);
      const Real* probabilities = buffers_.probabilities(job, row, begin, length);
      write_block(job, row.grad().from(begin), length, idle, [=](int64_t i) HWY_ATTR {
        const auto mass = rules.spread_mass(load(weights + i), load(probabilities + i));
        return rules.gradient_from_power(load(powers + begin + i), mass, factors);
      });
    });
  }

  static void plain_gradient(const Job<Real>& job, const Tile<Real>& tile, const Row& row,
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

  void staged_gradient(const Job<Real>& job, const Tile<Real>& tile, const Row& row,
                       int64_t count) {
    const int64_t p = row.position();
    const VectorRules<Real> rules(job.rules);
    const Factors factors{splat(tile.stats.max[p]), splat(tile.exp_factor[p]),
                          splat(tile.upstream[p])};
    Prefetcher ahead = prefetch_strip<Real>(row.logits());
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

  void write_target_gradient(const Job<Real>& job, const Tile<Real>& tile, const Row& row,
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
