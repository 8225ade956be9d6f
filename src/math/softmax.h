// The softmax family as its kernels receive it, and what a row's statistics turn into.
#pragma once

#include <cmath>
#include <cstdint>

#include "math/axis.h"
#include "math/row_stats.h"

namespace logitkit {

// With p = exp(x - reference) * scale, and g the upstream gradient, each element becomes:
enum class SoftmaxKind : uint8_t {
  kSoftmax,             // p
  kLogSoftmax,          // x - reference - log_sum
  kSoftmaxBackward,     // p * (g - dot), with dot the sum of p * g
  kLogSoftmaxBackward,  // g - p * dot, with dot the sum of g
  kLogSumExpBackward,   // p * dot, with dot the row's one g
  kLogSumExp,           // Nothing; the row gives reference + log_sum.
  kNormalizers,         // Nothing; the row gives reference and log_sum, as two dense doubles.
};

template <class Real>
struct SoftmaxFactors {
  Real reference;
  Real scale;
  Real log_sum;
  Real dot;
};

struct SoftmaxProblem {
  enum Operand { kInput, kUpstream, kOut, kOperands };

  SoftmaxKind kind;
  int64_t size;
  bool axis_is_inner;
  AxisTensor<const void> input;
  AxisTensor<const void> upstream;
  AxisTensor<void> out;
  Layout<kOperands> rows;

  LK_HOST_DEVICE bool writes_elements() const { return kind < SoftmaxKind::kLogSumExp; }
  // Whether there is a g for each element. A part of a row then keeps its share of dot in `mass`,
  // for kSoftmaxBackward as the sum of exp(x - the part's maximum) * g.
  LK_HOST_DEVICE bool sums_upstream() const {
    return kind == SoftmaxKind::kSoftmaxBackward || kind == SoftmaxKind::kLogSoftmaxBackward;
  }

  // A part's `mass` as seen from a maximum at least as high as its own.
  template <class Real>
  LK_HOST_DEVICE Real mass_below(Real max, const RowStats<Real>& part) const {
    if (kind != SoftmaxKind::kSoftmaxBackward) return part.mass;
    return part.mass * std::exp(part.max - reference_key(max));
  }

  // Statistics do not tell NaN from +inf, but logsumexp does. Only such rows are read again.
  template <class Real>
  LK_HOST_DEVICE bool must_look_for_nan(const RowStats<Real>& stats) const {
    return stats.rest != stats.rest &&
           (kind == SoftmaxKind::kLogSumExp || kind == SoftmaxKind::kLogSumExpBackward);
  }

  LK_HOST_DEVICE bool has_nan(const Offsets<kOperands>& at, int64_t first, int64_t step) const {
    for (int64_t i = first; i < size; i += step) {
      const auto value = load_float<double>(input.data, input.dtype, at[kInput] + i * input.stride);
      if (value != value) return true;
    }
    return false;
  }

  // `sum_is_infinite` says that must_look_for_nan held and none was found.
  template <class Real>
  LK_HOST_DEVICE SoftmaxFactors<Real> factors(const Offsets<kOperands>& at,
                                              const RowStats<Real>& stats,
                                              bool sum_is_infinite) const {
    const Real rest = sum_is_infinite ? 0 : stats.settled_rest();
    SoftmaxFactors<Real> result{sum_is_infinite ? infinity<Real>() : reference_key(stats.max),
                                1 / (1 + rest), 0, stats.mass};
    if (kind == SoftmaxKind::kSoftmaxBackward) {
      result.dot *= result.scale;
    } else if (kind == SoftmaxKind::kLogSumExpBackward) {
      result.dot = load_float<Real>(upstream.data, upstream.dtype, at[kUpstream]);
    } else if (kind == SoftmaxKind::kLogSumExp && stats.max == -infinity<Real>() &&
               stats.rest == stats.rest) {
      result.log_sum = -infinity<Real>();
    } else if (kind == SoftmaxKind::kLogSoftmax || !writes_elements()) {
      result.log_sum = std::log1p(rest);
    }
    return result;
  }

  // For the kinds that write no elements.
  template <class Real>
  LK_HOST_DEVICE void write_row(const Offsets<kOperands>& at,
                                const SoftmaxFactors<Real>& row) const {
    if (kind == SoftmaxKind::kLogSumExp) {
      store_float(out.data, out.dtype, at[kOut], row.reference + row.log_sum);
    } else {
      static_cast<double*>(out.data)[at[kOut]] = row.reference;
      static_cast<double*>(out.data)[at[kOut] + 1] = row.log_sum;
    }
  }
};

}  // namespace logitkit
