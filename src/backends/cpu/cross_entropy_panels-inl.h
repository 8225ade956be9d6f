// Cross-entropy's passes over short rows and strided class axes, with vectors across positions.
#if defined(LOGITKIT_CPU_CROSS_ENTROPY_PANELS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_CROSS_ENTROPY_PANELS_INL_H_
#undef LOGITKIT_CPU_CROSS_ENTROPY_PANELS_INL_H_
#else
#define LOGITKIT_CPU_CROSS_ENTROPY_PANELS_INL_H_
#endif

#include <algorithm>

#include "backends/cpu/cross_entropy_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// One worker's scratch memory, and the passes that use it.
template <class Real>
class PanelPasses : public PanelCuts {
 public:
  using Job = LossJob<Real>;

  void prepare(const LossJob<Real>& /*job*/) { loaded_ = {-1, -1}; }

  void gather_stats(const LossJob<Real>& job, const LossTile<Real>& tile, int64_t begin,
                    int64_t count, PanelStats<Real>& stats) {
    load_panels(job, tile, begin, count);
    Real* keys = keys_of(job, tile, count);
    const NextPanel next = panel_after(job, tile, begin, count);
    const bool plain = !job.problem.has_spread();
    // A loss has the same bits with and without its gradient.
    const bool matches_forward = plain && job.problem.loss.data != nullptr;
    if (plain && !job.writes_elements) {
      consume_panel(keys, count, tile.size, job.rules.map, next, stats);
    } else if (job.keeps_powers || matches_forward) {
      Real* powers = job.keeps_powers ? result_ : probabilities_;  // A plain target leaves it free.
      panel_stats(keys, count, tile.size, job.rules.map, next, stats, powers);
      if (matches_forward) sum_as_if_consumed(keys, powers, count, tile.size, stats);
    } else {
      panel_stats(keys, count, tile.size, job.rules.map, next, stats);
    }
    if (job.problem.has_spread()) {
      add_spread(job, tile, begin, count, keys, stats);
    } else {
      stats.clear_spread(tile.size);
    }
  }

  void write_elements_of(const LossJob<Real>& job, const LossTile<Real>& tile, int64_t begin,
                         int64_t count) {
    const Problem& problem = job.problem;
    load_panels(job, tile, begin, count);
    if (problem.target_grad.data != nullptr) {
      find_target_gradients(job, tile, begin, count);
      store_panel(+result_, patch_of(tile, problem.target_grad, Problem::kTargetGrad, begin, count),
                  job.stream);
    }
    if (problem.grad.data != nullptr) {
      find_gradients(job, tile, begin, count);
      store_panel(+result_, patch_of(tile, problem.grad, Problem::kGrad, begin, count), job.stream);
    }
  }

 private:
  static constexpr int64_t kN = kLanes<Real>;

  // The gradient pass finds the panels as the first pass left them, if the rows fit in one.
  void load_panels(const LossJob<Real>& job, const LossTile<Real>& tile, int64_t begin,
                   int64_t count) {
    if (loaded_ == std::pair(tile.first, begin)) return;
    loaded_ = {tile.first, begin};
    const Problem& problem = job.problem;
    load_panel(patch_of(tile, problem.logits, Problem::kLogits, begin, count), +logits_);
    if (!problem.is_soft()) return;
    load_panel(patch_of(tile, problem.target, Problem::kTarget, begin, count), +probabilities_);
  }

  static NextPanel panel_after(const LossJob<Real>& job, const LossTile<Real>& tile, int64_t begin,
                               int64_t count) {
    return next_panel(patch_of(tile, job.problem.logits, Problem::kLogits, begin, count),
                      job.problem.positions, begin + count == job.num_classes, kN);
  }

  // Without a cap these are the logits, and with one they are in `result_`.
  Real* keys_of(const LossJob<Real>& job, const LossTile<Real>& tile, int64_t count) {
    if (!job.rules.map.has_cap()) return logits_;
    return cap_panel(+logits_, count, tile.size, job.rules.map, +result_);
  }

  static HWY_INLINE Real weight_of(const LossJob<Real>& job, int64_t c) {
    return job.weights != nullptr ? job.weights[c] : 1;
  }

  HWY_INLINE Vec<Real> probabilities_at(bool soft, int64_t index) const {
    return soft ? load(probabilities_ + index) : splat(Real{0});
  }

  void add_spread(const LossJob<Real>& job, const LossTile<Real>& tile, int64_t begin,
                  int64_t count, const Real* keys, PanelStats<Real>& stats) const {
    const VectorRules<Real> rules(job.rules);
    const bool soft = job.problem.is_soft();
    for (int64_t p = 0; p < tile.size; p += kN) {
      const auto scaled_max = rules.scaled(shift_ofs(load(stats.max + p)));
      auto total = splat(Real{0});
      auto gap = total;
      for (int64_t c = 0, at = p; c < count; ++c, at += kPanelPitch) {
        const auto mass =
            rules.spread_mass(splat(weight_of(job, begin + c)), probabilities_at(soft, at));
        total = total + mass;
        gap = rules.add_gap(gap, mass, scaled_max, load(keys + at));
      }
      store(total, stats.mass + p);
      store(gap, stats.gap + p);
    }
  }

  // result_ = gradient_at(class, position, factors), or 0 at an ignored position.
  template <class GradientAt>
  HWY_INLINE void fill_gradients(const LossTile<Real>& tile, int64_t count,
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

  void find_gradients(const LossJob<Real>& job, const LossTile<Real>& tile, int64_t begin,
                      int64_t count) {
    using Factors = typename VectorRules<Real>::Factors;
    const VectorRules<Real> rules(job.rules);
    const bool soft = job.problem.is_soft();
    const Real* weights = job.weights;
    const auto mass = [&](int64_t c, int64_t p) HWY_ATTR {
      return rules.spread_mass(splat(weights != nullptr ? weights[begin + c] : 1),
                               probabilities_at(soft, c * kPanelPitch + p));
    };
    if (!job.keeps_powers) {
      const NextPanel next = panel_after(job, tile, begin, count);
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
    place_targets(tile.ids, tile.at_target, tile.size, begin, count, +result_);
  }

  void find_target_gradients(const LossJob<Real>& job, const LossTile<Real>& tile, int64_t begin,
                             int64_t count) {
    const CrossEntropyRules<Real> rules = job.rules;
    const Real* keys = keys_of(job, tile, count);
    for (int64_t c = 0; c < count; ++c) {
      const Real weight = weight_of(job, begin + c);
      for (int64_t p = 0, size = tile.size, i = c * kPanelPitch; p < size; ++p, ++i) {
        result_[i] = rules.target_gradient(tile.stats.max[p], tile.log_sum[p], keys[i], weight,
                                           tile.upstream[p]);
      }
    }
  }

  alignas(kCacheLine) Real logits_[kPanelSize];
  Real probabilities_[kPanelSize];
  Real result_[kPanelSize];
  std::pair<int64_t, int64_t> loaded_;  // The first position and class in the panels.
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
