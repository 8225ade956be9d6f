// The online softmax: running maxima, and sums that are rescaled whenever a maximum rises. `Op` is
// a row operator (rows/reduce.cuh).
#pragma once

#include <cmath>
#include <cstdint>

#include "backends/cuda/lane_group.cuh"
#include "backends/cuda/rows/exp.cuh"

namespace logitkit::cuda {

// The statistics of a part of a row, for kSoftmaxes rows of logits that are read side by side.
template <class Real, int kNumSoftmaxes, int kOwnSums>
struct OnlineStats {
  static constexpr int kSoftmaxes = kNumSoftmaxes;
  static constexpr int kSums = kOwnSums + 2 * kSoftmaxes;

  Real max[kSoftmaxes];
  Real sums[kSums];  // The operator's own, and then `ties` and `below` for each softmax.

  static __device__ OnlineStats empty() {
    OnlineStats stats{};
#pragma unroll
    for (Real& each : stats.max) each = -infinity<Real>();
    return stats;
  }

  // sum(exp(slope * (x - max))) is kept in two parts: the number of logits that equal the maximum,
  // and the terms of those below it. Otherwise the 1 would round a confident row's tiny terms away.
  __device__ Real& ties(int i) { return sums[kOwnSums + 2 * i]; }
  __device__ Real& below(int i) { return sums[kOwnSums + 2 * i + 1]; }
  __device__ Real sum_exp(int i) { return ties(i) + below(i); }
  // As in RowStats.
  __device__ Real sum_exp_others(int i) { return below(i) + std::fmax(ties(i) - 1, Real{0}); }
};

// Rescales `stats` to the maximum `max` of softmax `i`, if that is larger than the present one.
template <class Op, class Stats, class Real>
__device__ void raise_max(const Op& op, Stats& stats, int i, Real max) {
  if (!(max > stats.max[i])) return;
  const Real decay = fast_exp2((stats.max[i] - max) * op.slope_log2(i));
  op.rescale(stats, i, max, decay);
  stats.below(i) = stats.sum_exp(i) * decay;
  stats.ties(i) = 0;
  stats.max[i] = max;
}

// The same for the largest of the logits `x`. It skips a NaN, which then shows in the sum.
template <class Op, class Stats, class Real, int kCount>
__device__ void raise_max_to(const Op& op, Stats& stats, int i, const Real (&x)[kCount]) {
  Real max = stats.max[i];
#pragma unroll
  for (const Real each : x) max = std::fmax(max, each);
  raise_max(op, stats, i, max);
}

// Adds the logits `x` to softmax `i`, and gives exps = exp(slope * (x - max)) for the new maximum.
// Returns how many of them equal that maximum.
template <class Op, class Stats, class Real, int kCount>
__device__ Real add_logits(const Op& op, Stats& stats, int i, const Real (&x)[kCount],
                           Real (&exps)[kCount]) {
  raise_max_to(op, stats, i, x);
  const Real shift = shift_of(stats.max[i]);
  // The pack is summed by itself, because the running sum would round each tiny term away.
  Real ties = 0;
  Real below = 0;
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    const Real difference = x[j] - shift;
    exps[j] = fast_exp2(difference * op.slope_log2(i));
    if (difference == 0) {
      ties += 1;
    } else {
      below += exps[j];
    }
  }
  stats.ties(i) += ties;
  stats.below(i) += below;
  return ties;
}

// Merges the lanes' statistics. Every lane gets the result.
template <class Op, class Stats>
__device__ Stats merge_lanes(const Op& op, const LaneGroup& lanes, Stats stats) {
  const auto larger = [](auto a, auto b) { return std::fmax(a, b); };
#pragma unroll
  for (int i = 0; i < Stats::kSoftmaxes; ++i) {
    raise_max(op, stats, i, lanes.reduce(stats.max[i], larger));
  }
  for (int distance = lanes.size / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (auto& sum : stats.sums) sum += lanes.exchange(sum, distance);
  }
  return stats;
}

// A warp merges the statistics of a row's `count` spans, which lie `stride` apart. A lane finds its
// maximum first and sums in double, so that the error does not grow with the number of spans.
template <class Op, class Stats>
__device__ Stats merge_spans(const Op& op, const LaneGroup& warp, const Stats* parts, int64_t count,
                             int64_t stride) {
  Stats own = Stats::empty();
#pragma unroll 1
  for (int64_t span = warp.lane; span < count; span += kWarp) {
#pragma unroll
    for (int i = 0; i < Stats::kSoftmaxes; ++i) {
      own.max[i] = std::fmax(own.max[i], parts[span * stride].max[i]);
    }
  }
  double sums[Stats::kSums] = {};
#pragma unroll 1
  for (int64_t span = warp.lane; span < count; span += kWarp) {
    Stats part = parts[span * stride];
#pragma unroll
    for (int i = 0; i < Stats::kSoftmaxes; ++i) raise_max(op, part, i, own.max[i]);
#pragma unroll
    for (int k = 0; k < Stats::kSums; ++k) sums[k] += part.sums[k];
  }
#pragma unroll
  for (int k = 0; k < Stats::kSums; ++k) own.sums[k] = static_cast<typename Op::Real>(sums[k]);
  return merge_lanes(op, warp, own);
}

}  // namespace logitkit::cuda
