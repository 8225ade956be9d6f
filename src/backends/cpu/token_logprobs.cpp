// Log-probabilities with entropy on the CPU. A thread takes a whole row, a block at a time, and
// writes its gradient while the row is still in the cache. Short or strided rows go through panels.
#include "rules/token_logprobs.h"
#include "core/runtime.h"

#include <algorithm>

#include "backends/cpu/simd/dispatch.h"
#include "backends/cpu/simd/float_mode.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/token_logprobs.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/select-inl.h"
#include "backends/cpu/token_logprobs_panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

template <class Real>
class EntropyRows {
 public:
  EntropyRows(const TokenLogprobsProblem& problem, bool stream)
      : problem_(problem),
        tokens_(problem.tokens),
        map_(LogitMap<Real>::of(tokens_.logit_scale, tokens_.softcap)),
        stream_(stream) {}

  void run(int64_t index) {
    const TokenPosition<Real> at(problem_, index);
    const InStrip row{tokens_.logits.data, tokens_.logits.dtype, at.logits_offset(),
                      tokens_.logits.stride};
    const EntropyStats<Real> stats = at.is_counted() ? scan(row) : EntropyStats<Real>::empty();
    at.write_results(stats, map_);
    if (tokens_.grad.data == nullptr) return;
    const OutStrip grad{tokens_.grad.data, tokens_.grad.dtype, at.grad_offset(),
                        tokens_.grad.stride};
    if (!at.is_counted()) return fill(grad, at.filler());
    const EntropyGradient<Real> gradient = at.gradient(stats, map_);
    if (std::isnan(gradient.constant)) return fill(grad, not_a_number<Real>());
    write_gradient(row, stats.max, gradient, grad);
    store_float(grad.data, grad.dtype, grad.from(at.id()).offset, gradient.at_target);
  }

 private:
  using V = Vec<Real>;
  static constexpr int64_t kN = kLanes<Real>;

  int64_t length_at(int64_t begin) const { return std::min(kBlock, tokens_.num_classes - begin); }
  static int64_t in_pairs(int64_t length) { return ceil_div(length, 2 * kN) * 2 * kN; }

  // A block as whole pairs of vectors, filled up with -inf.
  const Real* padded_block(const InStrip& from, int64_t length) {
    if (length == in_pairs(length)) return load_block(from, length, logits_);
    copy_to_buffer(from, length, logits_);
    std::fill(logits_ + length, logits_ + in_pairs(length), -infinity<Real>());
    return logits_;
  }

  EntropyStats<Real> scan(const InStrip& row) {
    auto stats = EntropyStats<double>::empty();
    Prefetcher ahead = prefetch_strip<Real>(row, kBlock);
    const Cap<Real> cap(map_);
    for (int64_t begin = 0; begin < tokens_.num_classes; begin += kBlock) {
      const int64_t length = in_pairs(length_at(begin));
      const Real* keys = padded_block(row.from(begin), length_at(begin));
      if (map_.has_cap()) {
        for (int64_t i = 0; i < length; i += kN) store(cap(load(keys + i)).key, result_ + i);
        keys = result_;
      }
      const Real max = block_max(keys, length);
      if (max > stats.max) {
        EntropyStats<double> block = block_sums<true>(keys, length, max, ahead);
        block.argmax = begin + find_first(keys, length, max);
        stats = merge<double>(stats, block, map_.slope);
      } else {
        const auto reference = static_cast<Real>(shift_of(stats.max));
        const EntropyStats<double> block = block_sums<false>(keys, length, reference, ahead);
        stats.sum_exp_others += block.sum_exp_others;
        stats.moment += block.moment;
      }
    }
    return stats.template as<Real>();
  }

  // A block's sums against `max`, whose own 1 is left out if the block holds it.
  template <bool kHoldsMax>
  HWY_INLINE EntropyStats<double> block_sums(const Real* keys, int64_t length, Real max,
                                             Prefetcher& ahead) const {
    const Exp2<Real> exp(map_.slope_log2);
    const V reference = splat(max);
    ExpSum<Real, kHoldsMax> total;
    V moment = splat(Real{0});
    Prefetcher local = ahead;
    for (int64_t i = 0; i < length;) {
      const V before = total.begin_group();
      V moments = splat(Real{0});
      for (const int64_t end = std::min(i + kGroupTerms * kN, length); i < end; i += 2 * kN) {
        local.advance<2 * kN * sizeof(Real)>();
        const V first = bounded(load(keys + i) - reference);
        const V second = bounded(load(keys + i + kN) - reference);
        const V part = total.add(first, exp) * first;
        moments = moments - hn::MulAdd(total.add(second, exp), second, part);
      }
      total.end_group(before);
      moment = moment + moments;
    }
    ahead = local;
    return {max, total.sum_exp_others(), sum_of_lanes(moment), 0};
  }

  void fill(const OutStrip& grad, Real value) {
    std::fill_n(result_, length_at(0), value);
    for (int64_t begin = 0; begin < tokens_.num_classes; begin += kBlock) {
      store_block(result_, length_at(begin), grad.from(begin), stream_);
    }
  }

  void write_gradient(const InStrip& row, Real max, const EntropyGradient<Real>& gradient,
                      const OutStrip& grad) {
    const Exp2<Real> exp(map_.slope_log2);
    const Cap<Real> cap(map_);
    const bool has_cap = map_.has_cap();
    const V reference = splat(max);
    const V constant = splat(gradient.constant);
    const V linear = splat(gradient.linear);
    const auto at_key = [&](V key) HWY_ATTR {
      return entropy_gradient(key - reference, exp, constant, linear);
    };
    for (int64_t begin = 0; begin < tokens_.num_classes; begin += kBlock) {
      const int64_t length = length_at(begin);
      const Real* logits = padded_block(row.from(begin), length);
      for (int64_t i = 0; i < length; i += kN) {
        if (has_cap) {
          const auto capped = cap(load(logits + i));
          store(at_key(capped.key) * capped.derivative, result_ + i);
        } else {
          store(at_key(load(logits + i)), result_ + i);
        }
      }
      store_block(result_, length, grad.from(begin), stream_);
    }
  }

  alignas(kCacheLine) Real logits_[kBlock];
  Real result_[kBlock];
  const TokenLogprobsProblem& problem_;
  const CrossEntropyProblem& tokens_;
  LogitMap<Real> map_;
  bool stream_;
};

template <class Real>
void run(Runtime& runtime, const TokenLogprobsProblem& problem) {
  // What a position costs beside its logits, counted in logits.
  constexpr int64_t kPositionCost = 200;
  // Below this, a row's own sums and merges cost more than turning it.
  constexpr int64_t kShortestEntropyRow = 128;
  const CrossEntropyProblem& tokens = problem.tokens;
  const int64_t count = problem.positions.count;
  const int64_t cost = 2 * tokens.num_classes + kPositionCost;
  const bool stream =
      !tokens.in_place() && tokens.grad.data != nullptr &&
      count * tokens.num_classes * dtype_size(tokens.logits.dtype) >= kSmallestStreamedOutput;
  const auto share = [&](int64_t items, int64_t item_cost, const auto& function) HWY_ATTR {
    runtime.executor.for_each(items, item_cost,
                              [&](int64_t begin, int64_t end, int worker) HWY_ATTR {
                                const FlushToZero flush;
                                for (int64_t item = begin; item < end; ++item)
                                  function(item, worker);
                                hwy::FlushStream();
                              });
  };
  if (tokens.num_classes >= kShortestEntropyRow &&
      suits_rows(tokens.num_classes, tokens.logits.stride, tokens.classes_are_inner)) {
    return share(count, cost, [&](int64_t index, int /*worker*/) HWY_ATTR {
      EntropyRows<Real>(problem, stream).run(index);
    });
  }
  const int64_t tiles = ceil_div(count, kTilePositions);
  auto* panels = runtime.workspace.take<EntropyPanels<Real>>(
      runtime.executor.workers(tiles, kTilePositions * cost));
  share(tiles, kTilePositions * cost,
        [&](int64_t tile, int worker) HWY_ATTR { panels[worker].run(problem, tile, stream); });
}

}  // namespace

void entropy_rows(Runtime& runtime, const TokenLogprobsProblem& problem) {
  if (problem.tokens.logits.dtype == DType::kFloat64) return run<double>(runtime, problem);
  run<float>(runtime, problem);
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {

void token_logprobs(Runtime& runtime, const TokenLogprobsProblem& problem) {
  LK_SIMD_KERNEL(runtime.simd_target, entropy_rows)(runtime, problem);
}

}  // namespace logitkit::cpu
#endif
