// Cross-entropy's passes over short rows and strided class axes, with vectors across positions.
#if defined(LOGITKIT_CPU_CROSS_ENTROPY_PANELS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_CROSS_ENTROPY_PANELS_INL_H_
#undef LOGITKIT_CPU_CROSS_ENTROPY_PANELS_INL_H_
#else
#define LOGITKIT_CPU_CROSS_ENTROPY_PANELS_INL_H_
#endif

#include <algorithm>

#include "cpu/cross_entropy_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// One worker's scratch memory, and the passes that use it.
template <class Real>
class PanelPasses {
 public:
  // Classes in a panel: few enough for the L2 cache, and for sums in float to stay accurate.
  static constexpr int64_t kSpan = 128;

  static int64_t tile_size(int64_t /*num_classes*/) { return kPanelPositions; }

  // The powers stay in the worker's own panel, so it must hold whole rows.
  static bool can_keep_powers(int64_t num_classes) {
    return Pieces(num_classes, kSpan).count() == 1;
  }
  static int64_t kept_size(const Job<Real>& /*job*/) { return 0; }

  void prepare(const Job<Real>& /*job*/) { loaded_ = {-1, -1}; }

  void gather_stats(const Job<Real>& job, const Tile<Real>& tile, int64_t begin, int64_t count,
                    PanelStats<Real>& stats) {
    load_panels(job, tile, begin, count);
    const Real* keys = job.rules.map.has_cap() ? write_keys(job, tile, count) : logits_;
    const NextPanel next = next_panel(job, tile, begin, count);
    if (job.keeps_powers) {
      panel_stats(keys, count, tile.size, job.rules.map, next, stats, +result_);
    } else {
      panel_stats(keys, count, tile.size, job.rules.map, next, stats);
    }
    if (job.problem.has_spread()) {
      add_spread(job, tile, begin, count, keys, stats);
    } else {
      std::fill_n(stats.mass, tile.size, Real{0});
      std::fill_n(stats.gap, tile.size, Real{0});
    }
  }

  void write_gradients(const Job<Real>& job, const Tile<Real>& tile, int64_t begin, int64_t count) {
    const Problem& problem = job.problem;
    load_panels(job, tile, begin, count);
    if (problem.target_grad.data != nullptr) {
      find_target_gradients(job, tile, begin, count);
      store_result(job, tile, problem.target_grad, Problem::kTargetGrad, begin, count);
    }
    if (problem.grad.data != nullptr) {
      find_gradients(job, tile, begin, count);
      store_result(job, tile, problem.grad, Problem::kGrad, begin, count);
    }
  }

  void finish(const Job<Real>& /*job*/) {}

 private:
  static constexpr int64_t kN = kLanes<Real>;
  static constexpr int64_t kPanelSize = Pieces::longest(kSpan) * kPanelPitch;

  template <class Void>
  static Patch<Void> patch_of(const Problem& problem, const ClassTensor<Void>& tensor, int operand,
                              const Run& run, int64_t begin, int64_t count) {
    Strip<Void> positions = along_run(problem, tensor, operand, run);
    positions.offset += begin * tensor.class_stride;
    return {positions, tensor.class_stride, run.length, count};
  }

  // The gradient pass finds the panels as the first pass left them, if the rows fit in one.
  void load_panels(const Job<Real>& job, const Tile<Real>& tile, int64_t begin, int64_t count) {
    if (loaded_ == std::pair(tile.first, begin)) return;
    loaded_ = {tile.first, begin};
    const Problem& problem = job.problem;
    for (const Run& run : tile.runs()) {
      load_panel(patch_of(problem, problem.logits, Problem::kLogits, run, begin, count),
                 logits_ + run.at, staging_);
      if (!problem.is_soft()) continue;
      load_panel(patch_of(problem, problem.target, Problem::kTarget, run, begin, count),
                 probabilities_ + run.at, staging_);
    }
  }

  void store_result(const Job<Real>& job, const Tile<Real>& tile, const ClassTensor<void>& tensor,
                    int operand, int64_t begin, int64_t count) {
    for (const Run& run : tile.runs()) {
      store_panel(result_ + run.at, patch_of(job.problem, tensor, operand, run, begin, count),
                  staging_, job.stream);
    }
  }

  // The next span of this tile, or else the first of the next tile.
  static NextPanel next_panel(const Job<Real>& job, const Tile<Real>& tile, int64_t begin,
                              int64_t count) {
    const Problem& problem = job.problem;
    const bool last_span = begin + count == problem.num_classes;
    const int64_t position = last_span ? tile.first + tile.size : tile.first;
    if (position == problem.positions.count) return {problem.logits.data};
    const int64_t size = dtype_size(problem.logits.dtype);
    const int64_t class_stride = problem.logits.class_stride;
    const int64_t offset = problem.positions.offsets(position)[Problem::kLogits] +
                           (last_span ? 0 : (begin + count) * class_stride);
    // Short rows lie side by side, so there the classes share out the rows of one vector.
    return {static_cast<const char*>(problem.logits.data) + offset * size,
            problem.positions.inner_stride(Problem::kLogits) * size,
            class_stride * size * (class_stride == 1 ? 2 * kN : 1)};
  }

  const Real* write_keys(const Job<Real>& job, const Tile<Real>& tile, int64_t count) {
    const VectorRules<Real> rules(job.rules);
    for (int64_t row = 0; row < count * kPanelPitch; row += kPanelPitch) {
      for (int64_t p = 0; p < tile.size; p += kN) {
        store(rules.key(load(logits_ + row + p)), result_ + row + p);
      }
    }
    return result_;
  }

  static HWY_INLINE Real weight_of(const Job<Real>& job, int64_t c) {
    return job.weights != nullptr ? job.weights[c] : 1;
  }

  HWY_INLINE Vec<Real> probabilities_at(bool soft, int64_t index) const {
    return soft ? load(probabilities_ + index) : splat(Real{0});
  }

  void add_spread(const Job<Real>& job, const Tile<Real>& tile, int64_t begin, int64_t count,
                  const Real* keys, PanelStats<Real>& stats) const {
    const VectorRules<Real> rules(job.rules);
    const bool soft = job.problem.is_soft();
    for (int64_t p = 0; p < tile.size; p += kN) {
      const auto reference = reference_keys(load(stats.max + p));
      auto total = splat(Real{0});
      auto gap = total;
      for (int64_t c = 0, at = p; c < count; ++c, at += kPanelPitch) {
        const auto mass =
            rules.spread_mass(splat(weight_of(job, begin + c)), probabilities_at(soft, at));
        total = total + mass;
        gap = rules.add_gap(gap, mass, reference - load(keys + at));
      }
      store(total, stats.mass + p);
      store(gap, stats.gap + p);
    }
  }

  // result_ = gradient_at(class, position, factors), or 0 at an ignored position.
  template <class GradientAt>
  HWY_INLINE void fill_gradients(const Tile<Real>& tile, int64_t count,
                                 const GradientAt& gradient_at) {
    for (int64_t p = 0, size = tile.size; p < size; p += kN) {
      const typename VectorRules<Real>::Factors factors{
          load(tile.stats.max + p), load(tile.exp_factor + p), load(tile.upstream + p)};
      const auto ignored = hn::Eq(load(tile.counts + p), splat(Real{0}));
      for (int64_t c = 0, at = p; c < count; ++c, at += kPanelPitch) {
        store(hn::IfThenZeroElse(ignored, gradient_at(c, p, factors)), result_ + at);
      }
    }
  }

  void find_gradients(const Job<Real>& job, const Tile<Real>& tile, int64_t begin, int64_t count) {
    using Factors = typename VectorRules<Real>::Factors;
    const VectorRules<Real> rules(job.rules);
    const bool soft = job.problem.is_soft();
    const Real* weights = job.weights;
    const auto mass = [&](int64_t c, int64_t p) HWY_ATTR {
      return rules.spread_mass(splat(weights != nullptr ? weights[begin + c] : 1),
                               probabilities_at(soft, c * kPanelPitch + p));
    };
    if (!job.keeps_powers) {
      const NextPanel next = next_panel(job, tile, begin, count);
      fill_gradients(tile, count, [&](int64_t c, int64_t p, const Factors& at) HWY_ATTR {
        prefetch(next.base, p * next.position_stride + c * next.class_stride);
        return rules.gradient(load(logits_ + c * kPanelPitch + p), mass(c, p), at);
      });
    } else if (job.problem.has_spread()) {
      fill_gradients(tile, count, [&](int64_t c, int64_t p, const Factors& at) HWY_ATTR {
        return rules.gradient_from_power(load(result_ + c * kPanelPitch + p), mass(c, p), at);
      });
    } else {
      fill_gradients(tile, count, [&](int64_t c, int64_t p, const Factors& at) HWY_ATTR {
        return at.exp_factor * load(result_ + c * kPanelPitch + p);
      });
    }
    const int64_t size = tile.size;
    for (int64_t p = 0; p < size; ++p) {
      // A target outside the span goes to the spare row after it, which spares a branch.
      const auto c = std::min<uint64_t>(tile.ids[p] - begin, count);
      result_[c * kPanelPitch + p] = tile.at_target[p];
    }
  }

  void find_target_gradients(const Job<Real>& job, const Tile<Real>& tile, int64_t begin,
                             int64_t count) {
    const CrossEntropyRules<Real> rules = job.rules;
    write_keys(job, tile, count);
    for (int64_t c = 0; c < count; ++c) {
      Real* HWY_RESTRICT keys = result_ + c * kPanelPitch;
      const Real weight = weight_of(job, begin + c);
      for (int64_t p = 0, size = tile.size; p < size; ++p) {
        keys[p] = rules.target_gradient(tile.stats.max[p], tile.log_sum[p], keys[p], weight,
                                        tile.upstream[p]);
      }
    }
  }

  alignas(kCacheLine) Real logits_[kPanelSize];
  Real probabilities_[kPanelSize];
  Real result_[kPanelSize];
  Real staging_[kPanelPositions * kShortestRow];
  std::pair<int64_t, int64_t> loaded_;  // The first position and class in the panels.
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
