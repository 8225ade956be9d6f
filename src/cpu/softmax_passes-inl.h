// The softmax family's two passes, with vectors along a long row or across the rows of a panel.
#if defined(LOGITKIT_CPU_SOFTMAX_PASSES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_SOFTMAX_PASSES_INL_H_
#undef LOGITKIT_CPU_SOFTMAX_PASSES_INL_H_
#else
#define LOGITKIT_CPU_SOFTMAX_PASSES_INL_H_
#endif

#include <algorithm>
#include <numbers>
#include <type_traits>

#include "cpu/row_stats-inl.h"
#include "math/softmax.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

using SoftmaxOffsets = Offsets<SoftmaxProblem::kOperands>;

HWY_INLINE RowStats<double> merge_spans(const SoftmaxProblem& problem, const RowStats<double>& a,
                                        const RowStats<double>& b) {
  RowStats<double> merged = merge(a, b, 1.0);
  merged.mass = problem.mass_below(merged.max, a) + problem.mass_below(merged.max, b);
  return merged;
}

// Also writes the row's result, if it is one of its own.
template <class Real>
HWY_INLINE SoftmaxFactors<Real> finish_row(const SoftmaxProblem& problem, const SoftmaxOffsets& at,
                                           const RowStats<Real>& stats) {
  const bool infinite = problem.must_look_for_nan(stats) && !problem.has_nan(at, 0, 1);
  const SoftmaxFactors<Real> factors = problem.factors(at, stats, infinite);
  if (!problem.writes_elements()) problem.write_row(at, factors);
  return factors;
}

// The table of SoftmaxKind, on vectors. `upstream()` loads g.
template <SoftmaxKind kKind, class Real, class Upstream>
HWY_INLINE Vec<Real> softmax_element(Vec<Real> x, const Upstream& upstream, Vec<Real> reference,
                                     Vec<Real> scale, Vec<Real> log_sum, Vec<Real> dot,
                                     const Exp2<Real>& exp) {
  if constexpr (kKind == SoftmaxKind::kLogSoftmax) return (x - reference) - log_sum;
  const auto p = exp(x - reference) * scale;
  if constexpr (kKind == SoftmaxKind::kSoftmaxBackward) return p * (upstream() - dot);
  if constexpr (kKind == SoftmaxKind::kLogSoftmaxBackward) return upstream() - p * dot;
  return kKind == SoftmaxKind::kSoftmax ? p : p * dot;
}

// Calls `visit` with a kind that writes elements, as a constant.
template <class Visitor>
HWY_INLINE void visit_kind(SoftmaxKind kind, const Visitor& visit) {
  using Kind = SoftmaxKind;
  switch (kind) {
    case Kind::kSoftmax:
      return visit(std::integral_constant<Kind, Kind::kSoftmax>());
    case Kind::kLogSoftmax:
      return visit(std::integral_constant<Kind, Kind::kLogSoftmax>());
    case Kind::kSoftmaxBackward:
      return visit(std::integral_constant<Kind, Kind::kSoftmaxBackward>());
    case Kind::kLogSoftmaxBackward:
      return visit(std::integral_constant<Kind, Kind::kLogSoftmaxBackward>());
    default:
      return visit(std::integral_constant<Kind, Kind::kLogSumExpBackward>());
  }
}

// One worker's scratch memory for spans of rows of at least kShortestRow elements.
template <class Real>
class SoftmaxRowPasses {
 public:
  // The unit in which threads share a row: long enough that merging costs nothing.
  static constexpr int64_t kSpan = 16 * kBlock;

  HWY_NOINLINE RowStats<Real> gather(const SoftmaxProblem& problem, const SoftmaxOffsets& at,
                                     int64_t begin, int64_t count) {
    const InStrip input = strip(problem.input, at[SoftmaxProblem::kInput], begin);
    const InStrip upstream = strip(problem.upstream, at[SoftmaxProblem::kUpstream], begin);
    RowScanner<Real> scanner(LogitMap<Real>::of(1, 0));
    Prefetcher ahead = prefetch_from(input);
    RowStats<double> summed = RowStats<double>::empty();  // Only its `max` and `mass`.
    const Pieces blocks(count, kBlock);
    for (int64_t block = 0; block < blocks.count(); ++block) {
      const int64_t first = blocks.begin(block);
      const int64_t length = blocks.length(block);
      const Real* x = load_block(input.from(first), length, x_);
      if (problem.kind == SoftmaxKind::kSoftmaxBackward) {
        scanner.add_block(x, length, ahead, +result_);
      } else {
        scanner.add_block(x, length, ahead);
      }
      if (!problem.sums_upstream()) continue;
      const double max = scanner.stats().max;
      if (max > summed.max) summed = {max, 0, problem.mass_below(max, summed), 0};
      const Real* g = load_block(upstream.from(first), length, g_);
      summed.mass += problem.kind == SoftmaxKind::kSoftmaxBackward ? sum<true>(g, length)
                                                                   : sum<false>(g, length);
    }
    RowStats<Real> stats = scanner.stats();
    stats.mass = static_cast<Real>(summed.mass);
    return stats;
  }

  HWY_NOINLINE void write(const SoftmaxProblem& problem, const SoftmaxOffsets& at, int64_t begin,
                          int64_t count, const SoftmaxFactors<Real>& factors, bool stream) {
    const InStrip input = strip(problem.input, at[SoftmaxProblem::kInput], begin);
    const InStrip upstream = strip(problem.upstream, at[SoftmaxProblem::kUpstream], begin);
    const OutStrip out = strip(problem.out, at[SoftmaxProblem::kOut], begin);
    const auto is_dense = [](const auto& tensor) {
      return tensor.dtype == dtype_of<Real>() && tensor.stride == 1;
    };
    if (is_dense(input) && is_dense(out) && (!problem.sums_upstream() || is_dense(upstream))) {
      const Real* g = problem.sums_upstream() ? upstream.as<Real>() : nullptr;
      return map(problem.kind, input.as<Real>(), g, count, factors, out.as<Real>(), stream);
    }
    const Pieces blocks(count, kBlock);
    for (int64_t block = 0; block < blocks.count(); ++block) {
      const int64_t first = blocks.begin(block);
      const int64_t length = blocks.length(block);
      const Real* g =
          problem.sums_upstream() ? load_block(upstream.from(first), length, g_) : nullptr;
      map(problem.kind, load_block(input.from(first), length, x_), g, length, factors, result_,
          false);
      store_block(result_, length, out.from(first), stream);
    }
  }

 private:
  template <class Void>
  static Strip<Void> strip(const AxisTensor<Void>& tensor, int64_t offset, int64_t begin) {
    return Strip<Void>{tensor.data, tensor.dtype, offset, tensor.stride}.from(begin);
  }

  // The loops count bytes of Real, so a narrower input is fetched at half the pace.
  static Prefetcher prefetch_from(const InStrip& input) {
    const int64_t size = dtype_size(input.dtype);
    return {input.data, input.offset * size + kPrefetchBytes,
            input.stride == 1 ? 2 * size / int64_t{sizeof(Real)} : 0};
  }

  // Of `g`, or with kWeighted of its products with the powers in `result_`.
  template <bool kWeighted>
  HWY_INLINE Real sum(const Real* g, int64_t count) const {
    constexpr int64_t kN = kLanes<Real>;
    const auto term = [&](int64_t i)
                          HWY_ATTR { return kWeighted ? load(g + i) * load(result_ + i) : load(g + i); };
    auto total = splat(Real{0});
    int64_t i = 0;
    for (; i + 2 * kN <= count; i += 2 * kN) {
      prefetch(g + i, kPrefetchBytes);
      total = total + (term(i) + term(i + kN));
    }
    for (; i + kN <= count; i += kN) total = total + term(i);
    if (i < count) total = total + hn::IfThenElseZero(last_lanes<Real>(count - i), term(count - kN));
    return sum_of_lanes(total);
  }

  static HWY_NOINLINE void map(SoftmaxKind kind, const Real* x, const Real* g, int64_t count,
                               const SoftmaxFactors<Real> row, Real* out, bool stream) {
    visit_kind(kind, [=](auto constant) HWY_ATTR {
      const Exp2<Real> exp(std::numbers::log2e_v<Real>);
      const auto reference = splat(row.reference);
      const auto scale = splat(row.scale);
      const auto log_sum = splat(row.log_sum);
      const auto dot = splat(row.dot);
      Prefetcher ahead = prefetch_along(x);
      write_elements(out, count, stream, ahead, [&](int64_t i) HWY_ATTR {
        return softmax_element<decltype(constant)::value, Real>(
            load(x + i), [&]() HWY_ATTR { return load(g + i); }, reference, scale, log_sum, dot, exp);
      });
    });
  }

  alignas(kCacheLine) Real x_[kLongestBlock];
  Real g_[kLongestBlock];
  Real result_[kLongestBlock];
};

// One worker's scratch memory for up to kPanelPositions neighbouring rows, short or strided.
template <class Real>
class SoftmaxPanelPasses {
 public:
  HWY_NOINLINE void run(const SoftmaxProblem& problem, const SoftmaxOffsets& at, int64_t rows,
                        bool stream) {
    const Pieces spans(problem.size, kSpan);
    for (int64_t span = 0; span < spans.count(); ++span) {
      load_panels(problem, at, rows, spans.begin(span), spans.length(span));
      gather(problem, rows, spans.length(span));
      for (int64_t p = 0; p < rows && spans.count() > 1; ++p) {
        const auto part = stats_.at(p).template as<double>();
        merged_[p] = span == 0 ? part : merge_spans(problem, merged_[p], part);
      }
    }
    SoftmaxOffsets row = at;
    for (int64_t p = 0; p < rows; ++p) {
      const auto stats = spans.count() > 1 ? merged_[p].template as<Real>() : stats_.at(p);
      const SoftmaxFactors<Real> factors = finish_row(problem, row, stats);
      reference_[p] = factors.reference;
      scale_[p] = factors.scale;
      log_sum_[p] = factors.log_sum;
      dot_[p] = factors.dot;
      for (int i = 0; i < SoftmaxProblem::kOperands; ++i) row.of[i] += problem.rows.inner_stride(i);
    }
    if (!problem.writes_elements()) return;
    for (Real* factor : {+reference_, +scale_, +log_sum_, +dot_}) pad(factor, rows);
    for (int64_t span = 0; span < spans.count(); ++span) {
      const int64_t count = spans.length(span);
      if (spans.count() > 1) load_panels(problem, at, rows, spans.begin(span), count);
      map(problem.kind, rows, count);
      store_panel(result_,
                  patch(problem, problem.out, SoftmaxProblem::kOut, at, rows, spans.begin(span), count),
                  staging_, stream);
    }
  }

 private:
  static constexpr int64_t kN = kLanes<Real>;
  static constexpr int64_t kSpan = 64;
  static constexpr int64_t kPanelSize = Pieces::longest(kSpan) * kPanelPitch;

  template <class Void>
  static Patch<Void> patch(const SoftmaxProblem& problem, const AxisTensor<Void>& tensor,
                           int operand, const SoftmaxOffsets& at, int64_t rows, int64_t begin,
                           int64_t count) {
    return {{tensor.data, tensor.dtype, at[operand] + begin * tensor.stride,
             problem.rows.inner_stride(operand)},
            tensor.stride,
            rows,
            count};
  }

  // Loops run on past the last row, where leftovers might be slow subnormal numbers.
  static void pad(Real* line, int64_t rows) {
    std::fill(line + rows, line + ceil_div(rows, 4 * kN) * 4 * kN, Real{0});
  }

  void load_panels(const SoftmaxProblem& problem, const SoftmaxOffsets& at, int64_t rows,
                   int64_t begin, int64_t count) {
    const auto fill = [&](const AxisTensor<const void>& tensor, int operand, Real* panel) HWY_ATTR {
      load_panel(patch(problem, tensor, operand, at, rows, begin, count), panel, staging_);
      for (int64_t c = 0; c < count && rows % (4 * kN) != 0; ++c) pad(panel + c * kPanelPitch, rows);
    };
    fill(problem.input, SoftmaxProblem::kInput, x_);
    if (problem.sums_upstream()) fill(problem.upstream, SoftmaxProblem::kUpstream, g_);
  }

  void gather(const SoftmaxProblem& problem, int64_t rows, int64_t count) {
    const bool weighted = problem.kind == SoftmaxKind::kSoftmaxBackward;
    if (weighted) {
      panel_stats(+x_, count, rows, LogitMap<Real>::of(1, 0), {x_}, stats_, +result_);
    } else {
      panel_stats(+x_, count, rows, LogitMap<Real>::of(1, 0), {x_}, stats_);
    }
    for (int64_t p = 0; p < rows; p += kN) {
      auto total = splat(Real{0});
      for (int64_t c = 0, i = p; c < count && problem.sums_upstream(); ++c, i += kPanelPitch) {
        total = total + (weighted ? load(g_ + i) * load(result_ + i) : load(g_ + i));
      }
      store(total, stats_.mass + p);
      store(splat(Real{0}), stats_.gap + p);
    }
  }

  void map(SoftmaxKind kind, int64_t rows, int64_t count) {
    visit_kind(kind, [&](auto constant) HWY_ATTR {
      const Exp2<Real> exp(std::numbers::log2e_v<Real>);
      for (int64_t p = 0; p < rows; p += kN) {
        const auto reference = load(reference_ + p);
        const auto scale = load(scale_ + p);
        const auto log_sum = load(log_sum_ + p);
        const auto dot = load(dot_ + p);
        for (int64_t c = 0, i = p; c < count; ++c, i += kPanelPitch) {
          store(softmax_element<decltype(constant)::value, Real>(
                    load(x_ + i), [&]() HWY_ATTR { return load(g_ + i); }, reference, scale, log_sum,
                    dot, exp),
                result_ + i);
        }
      }
    });
  }

  PanelStats<Real> stats_;
  RowStats<double> merged_[kPanelPositions];
  Real reference_[kPanelPositions];
  Real scale_[kPanelPositions];
  Real log_sum_[kPanelPositions];
  Real dot_[kPanelPositions];
  Real x_[kPanelSize];
  Real g_[kPanelSize];
  Real result_[kPanelSize];
  Real staging_[kPanelPositions * kShortestRow];
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
