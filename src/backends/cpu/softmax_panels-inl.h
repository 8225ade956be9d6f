// The softmax family's two passes over short or strided rows, with vectors across positions.
#if defined(LOGITKIT_CPU_SOFTMAX_PANELS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_SOFTMAX_PANELS_INL_H_
#undef LOGITKIT_CPU_SOFTMAX_PANELS_INL_H_
#else
#define LOGITKIT_CPU_SOFTMAX_PANELS_INL_H_
#endif

#include <numbers>
#include <utility>

#include "backends/cpu/softmax_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// One worker's scratch memory, and the passes that use it.
template <class Real>
class SoftmaxPanelPasses : public PanelCuts {
 public:
  using Job = SoftmaxJob<Real>;
  using Tile = SoftmaxTile<Real>;

  void prepare(const Job& /*job*/) { loaded_ = {-1, -1}; }

  void gather_stats(const Job& job, const Tile& tile, int64_t begin, int64_t count,
                    PanelStats<Real>& stats) {
    load_panels(job, tile, begin, count);
    const auto map = LogitMap<Real>::of(1, 0);
    const NextPanel next = next_panel(job.input(tile, begin, count), job.problem.rows,
                                      begin + count == job.num_classes, kN);
    if (job.keeps_powers || job.weighs_upstream()) {
      panel_stats(+x_, count, tile.size, map, next, stats, +result_);
    } else if (job.writes_elements) {
      panel_stats(+x_, count, tile.size, map, next, stats);
    } else {
      consume_panel(+x_, count, tile.size, map, next, stats);
    }
    stats.clear_spread(tile.size);
    if (!job.problem.sums_upstream()) return;
    const bool weighs = job.weighs_upstream();
    for (int64_t p = 0, size = tile.size; p < size; p += 2 * kN) {
      Pair<Real> total{splat(Real{0}), splat(Real{0})};
      for (int64_t c = 0, i = p; c < count; ++c, i += kPanelPitch) {
        Pair<Real> g = load_pair(g_ + i);
        if (weighs) g = {g.first * load(result_ + i), g.second * load(result_ + i + kN)};
        total = {total.first + g.first, total.second + g.second};
      }
      store_pair<false>(total, stats.mass + p);
    }
  }

  void write_elements_of(const Job& job, const Tile& tile, int64_t begin, int64_t count) {
    load_panels(job, tile, begin, count);
    const SoftmaxKind kind = job.problem.kind;
    if (!job.keeps_powers && kind != SoftmaxKind::kLogSoftmax) {
      const Exp2<Real> exp(std::numbers::log2e_v<Real>);
      fill_result(tile, count, [&](int64_t i, int64_t p) HWY_ATTR {
        return exp(load(x_ + i) - load(tile.reference + p));
      });
    }
    visit_kind(kind, [&](auto constant) HWY_ATTR {
      const Real* values = constant == SoftmaxKind::kLogSoftmax ? x_ : result_;
      fill_result(tile, count, [&](int64_t i, int64_t p) HWY_ATTR {
        return softmax_element<decltype(constant)::value>(
            load(values + i), [&]() HWY_ATTR { return load(g_ + i); }, load(tile.reference + p),
            load(tile.scale + p), load(tile.log_sum + p), load(tile.dot + p));
      });
    });
    store_panel(+result_, job.out(tile, begin, count), job.stream);
  }

 private:
  static constexpr int64_t kN = kLanes<Real>;

  // The second pass finds the panels as the first left them, if the rows fit in one.
  void load_panels(const Job& job, const Tile& tile, int64_t begin, int64_t count) {
    if (std::exchange(loaded_, {tile.first, begin}) == std::pair(tile.first, begin)) return;
    load_panel(job.input(tile, begin, count), +x_);
    if (job.problem.sums_upstream()) load_panel(job.upstream(tile, begin, count), +g_);
  }

  // With `result_at(index in the panel, position)`.
  template <class ResultAt>
  HWY_INLINE void fill_result(const Tile& tile, int64_t count, const ResultAt& result_at) {
    const int64_t size = tile.size;
    for (int64_t line = 0; line < count * kPanelPitch; line += kPanelPitch) {
#pragma GCC unroll 2
      for (int64_t p = 0; p < size; p += kN) store(result_at(line + p, p), result_ + line + p);
    }
  }

  alignas(kCacheLine) Real x_[kPanelSize];
  Real g_[kPanelSize];
  Real result_[kPanelSize];
  std::pair<int64_t, int64_t> loaded_;  // The first position and class in the panels.
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
