// Log-probabilities with entropy for short or strided rows, with vectors across positions.
#if defined(LOGITKIT_CPU_TOKEN_LOGPROBS_PANELS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_TOKEN_LOGPROBS_PANELS_INL_H_
#undef LOGITKIT_CPU_TOKEN_LOGPROBS_PANELS_INL_H_
#else
#define LOGITKIT_CPU_TOKEN_LOGPROBS_PANELS_INL_H_
#endif

#include <algorithm>
#include <limits>

#include "backends/cpu/panel_stats-inl.h"
#include "rules/token_logprobs.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// Finite where the key is -inf, so that its product with a power of 0 is 0.
template <class V>
HWY_INLINE V bounded(V offset) {
  return at_least(offset, splat(std::numeric_limits<hn::TFromV<V>>::lowest()));
}

// EntropyGradient at a key that lies `offset` from the maximum.
template <class V>
HWY_INLINE V entropy_gradient(V offset, const Exp2<hn::TFromV<V>>& exp, V constant, V linear) {
  const V finite = bounded(offset);
  const V power = exp(finite);
  return hn::NegMulAdd(power * finite, linear, power * constant);
}

// One worker's scratch memory, and the steps of a tile.
template <class Real>
class EntropyPanels {
 public:
  void run(const TokenLogprobsProblem& problem, int64_t index, bool stream) {
    const CrossEntropyProblem& tokens = problem.tokens;
    const auto map = LogitMap<Real>::of(tokens.logit_scale, tokens.softcap);
    tile_.locate(tokens.positions, index, kTilePositions);
    const Pieces spans(tokens.num_classes, kPanelSpan);
    const auto load_span = [&](int64_t span) HWY_ATTR {
      load_panel(patch_of(tile_, tokens.logits, CrossEntropyProblem::kLogits, spans.begin(span),
                          spans.length(span)),
                 +logits_);
    };
    for (int64_t span = 0; span < spans.count(); ++span) {
      load_span(span);
      scan(map, spans.begin(span), spans.length(span));
    }
    finish_positions(problem, map);
    for (int64_t span = 0; span < spans.count() && tokens.grad.data != nullptr; ++span) {
      if (spans.count() > 1) load_span(span);
      find_gradients(map, spans.begin(span), spans.length(span));
      store_panel(+result_,
                  patch_of(tile_, tokens.grad, CrossEntropyProblem::kGrad, spans.begin(span),
                           spans.length(span)),
                  stream);
    }
  }

 private:
  using V = Vec<Real>;
  static constexpr int64_t kN = kLanes<Real>;

  // Merges a span's statistics into `stats_`.
  void scan(const LogitMap<Real>& map, int64_t begin, int64_t count) {
    const int64_t size = tile_.size;
    const Real* keys = logits_;
    if (map.has_cap()) keys = cap_panel(keys, count, size, map, +keys_);
    panel_stats(keys, count, size, map, {keys}, part_, +result_);
    // `gap` takes the moment, and `mass` the first class of the span that holds the maximum.
    for (int64_t p = 0; p < size; p += kN) {
      const V reference = shift_ofs(load(part_.max + p));
      V moment = splat(Real{0});
      V first = moment;
      for (int64_t c = count - 1, i = c * kPanelPitch + p; c >= 0; --c, i -= kPanelPitch) {
        const V key = load(keys + i);
        moment = hn::NegMulAdd(load(result_ + i), bounded(key - reference), moment);
        // The keys are compared, because a subnormal difference between them is flushed to zero.
        first = hn::IfThenElse(hn::Eq(key, reference), splat(static_cast<Real>(c)), first);
      }
      store(moment, part_.gap + p);
      store(first, part_.mass + p);
    }
    for (int64_t p = 0; p < size; ++p) {
      const EntropyStats<double> part{part_.max[p], part_.sum_exp_others[p], part_.gap[p],
                                      begin + static_cast<int64_t>(part_.mass[p])};
      stats_[p] = begin == 0 ? part : merge<double>(stats_[p], part, map.slope);
    }
  }

  void finish_positions(const TokenLogprobsProblem& problem, const LogitMap<Real>& map) {
    for (int64_t p = 0; p < tile_.size; ++p) {
      const TokenPosition<Real> at(problem, tile_.first + p);
      const EntropyStats<Real> stats = stats_[p].template as<Real>();
      at.write_results(stats, map);
      if (problem.tokens.grad.data == nullptr) continue;
      const EntropyGradient<Real> gradient =
          at.is_counted() ? at.gradient(stats, map) : EntropyGradient<Real>{at.filler(), 0, 0};
      is_filled_[p] = at.is_counted() && !std::isnan(gradient.constant) ? 0 : 1;
      ids_[p] = is_filled_[p] == 0 ? at.id() : -1;
      part_.max[p] = stats.max;
      constant_[p] = gradient.constant;
      linear_[p] = gradient.linear;
      at_target_[p] = gradient.at_target;
    }
  }

  void find_gradients(const LogitMap<Real>& map, int64_t begin, int64_t count) {
    const Exp2<Real> exp(map.slope_log2);
    const Cap<Real> cap(map);
    const bool has_cap = map.has_cap();
    const int64_t size = tile_.size;
    for (int64_t p = 0; p < size; p += kN) {
      const V max = load(part_.max + p);
      const V constant = load(constant_ + p);
      const V linear = load(linear_ + p);
      const auto is_filled = hn::Eq(load(is_filled_ + p), splat(Real{1}));
      for (int64_t i = p; i < count * kPanelPitch; i += kPanelPitch) {
        typename Cap<Real>::Capped capped{load(logits_ + i), splat(Real{1})};
        if (has_cap) capped = cap(capped.key);
        const V gradient = entropy_gradient(capped.key - max, exp, constant, linear);
        store(hn::IfThenElse(is_filled, constant, gradient * capped.derivative), result_ + i);
      }
    }
    place_targets(+ids_, +at_target_, size, begin, count, +result_);
  }

  alignas(kCacheLine) Real logits_[kPanelSize];
  Real keys_[kPanelSize];
  Real result_[kPanelSize];
  PanelStats<Real> part_;
  EntropyStats<double> stats_[kTilePositions];
  Real is_filled_[kTilePositions];  // 1 where the whole row's gradient is `constant_`.
  Real constant_[kTilePositions];
  Real linear_[kTilePositions];
  Real at_target_[kTilePositions];
  int64_t ids_[kTilePositions];
  TilePositions tile_;
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
