// The steps that every cross-entropy kernel is made of: open a position, scan its classes, finish
// it, and write its gradient.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "backends/cuda/pack.cuh"
#include "backends/cuda/row_stats.cuh"
#include "backends/cuda/spans.cuh"
#include "rules/cross_entropy.h"

namespace logitkit::cuda {

using Problem = CrossEntropyProblem;

// What a position's gradient needs from its whole row.
template <class Real>
struct GradientFactors {
  Real max;
  Real log_sum;
  Real upstream;
  PositionGradient<Real> gradient;
};

template <class Real>
struct CrossEntropyArgs {
  Problem problem;
  CrossEntropyRules<Real> rules;
  Spans spans;
  // Workspace. Each is null unless the call's kernels use it.
  LossTotals* tally;
  Real* losses;
  RowStats<Real>* parts;
  GradientFactors<Real>* factors;
};

template <class Real>
struct Position {
  int64_t index;
  Offsets<Problem::kOperands> offsets;
  int64_t id;   // -1 for a soft target.
  Real counts;  // 1 if it counts, 0 if it is ignored and NaN if its id is bad.
  Real target_weight;

  __device__ bool is_counted() const { return counts == 1; }
  __device__ bool is_bad() const { return counts != counts; }
};

// Checks the id as it loads it. Nothing is read through a bad one.
template <class Real>
__device__ Position<Real> open_position(const Problem& problem, int64_t index) {
  Position<Real> at{index, problem.positions.offsets(index), -1, 1, 0};
  if (problem.is_soft()) return at;
  at.id = load_integer(problem.target.data, problem.target.dtype, at.offsets[Problem::kTarget]);
  const AxisTensor<const void>& weight = problem.weight;
  if (!is_counted(problem.ids, at.id)) {
    at.counts = is_bad(problem.ids, at.id) ? not_a_number<Real>() : 0;
  } else if (weight.data != nullptr) {
    at.target_weight = load_float<Real>(weight.data, weight.dtype, at.id * weight.stride);
  } else {
    at.target_weight = 1;
  }
  return at;
}

// kDense is for long rows of stride 1 with a class target, and with smoothing only if there are no
// class weights. It spends the registers that this saves on more loads in flight.
template <class T, bool kDense>
class Steps {
 public:
  using Real = RealOf<T>;
  using Args = CrossEntropyArgs<Real>;

  __device__ Steps(const Args& args, int64_t position)
      : args_(args), problem_(args.problem), at_(open_position<Real>(args.problem, position)) {}

  __device__ bool reads_logits() const { return at_.is_counted(); }

  __device__ Row<const T> logits() const {
    return {static_cast<const T*>(problem_.logits.data) + at_.offsets[Problem::kLogits],
            kDense ? 1 : problem_.logits.stride, problem_.num_classes};
  }

  // What stands for a class outside the row: its exponential is 0.
  static __device__ T padding() { return narrow<T>(-infinity<Real>()); }

  // To be read before any thread overwrites the row in place.
  __device__ Real target_logit() const {
    if (!at_.is_counted() || problem_.is_soft()) return 0;
    if (problem_.is_slice() && problem_.stats_in != nullptr) return saved(4);
    const int64_t c = at_.id - problem_.slice.start;
    return problem_.holds_class(c) ? widen(logits().data[c * problem_.logits.stride]) : 0;
  }

  // The gradient of the result with respect to this position's loss, times the logit scale.
  __device__ Real upstream() const {
    if (!problem_.wants_grads()) return 0;
    const double scale = gradient_scale(problem_, args_.tally != nullptr ? args_.tally->weight : 0);
    return static_cast<Real>(load_number(problem_.upstream, at_.offsets[Problem::kUpstream]) *
                             scale) *
           at_.counts;
  }

  // Every lane gets the statistics of one span. `source` is `logits()` or a StagedSpan of it.
  template <class Source>
  __device__ RowStats<Real> scan(const Source& source, const Team& team, int64_t span) const {
    if (!at_.is_counted()) return {};
    const int64_t begin = span * args_.spans.length;
    LaneStats<Real> stats(args_.rules.map);
    for_each_pack(source, begin, args_.spans.end(begin), team,
                  [&](const Pack<T>& pack, int64_t first) { add_pack(pack, first, stats); });
    return stats.join(team, problem_.has_spread());
  }

  __device__ RowStats<Real> saved_stats() const {
    return {saved(0), saved(1), saved(2), problem_.is_slice() ? saved(3) : 0};
  }

  // The `leader` alone writes the position's results and reports its id.
  __device__ GradientFactors<Real> finish(RowStats<Real> stats, Real target_logit, Real upstream,
                                          bool leader) const {
    const CrossEntropyRules<Real>& rules = args_.rules;
    if (leader) write_stats(stats, target_logit);
    stats.sum_exp_others = stats.others_or_nan();
    Real target_capped_logit[1] = {target_logit};
    Real derivative[1] = {1};
    if (has_cap()) PackCap<T>{rules.map}.apply(target_capped_logit, derivative);
    const PositionFacts<Real> facts{stats, std::log1p(stats.sum_exp_others),
                                    problem_.is_soft() ? stats.max : target_capped_logit[0],
                                    at_.target_weight};
    if (leader) write_results(facts);
    if (!problem_.wants_grads()) return {};
    PositionGradient<Real> gradient =
        rules.gradient(facts, exp_below(facts.target_capped_logit, stats.max), upstream);
    gradient.at_target *= derivative[0];
    return {stats.max, facts.log_sum, upstream, gradient};
  }

  // The team writes the gradient of one span.
  template <class Source>
  __device__ void write_gradients(const Source& source, const GradientFactors<Real>& factors,
                                  const Team& team, int64_t span) const {
    const AxisTensor<void>& out = problem_.grad;
    // A call that works in place and has a bad id leaves the logits as they were.
    if (problem_.guards_logits() && args_.tally != nullptr && args_.tally->bad_ids > 0) return;
    const Row<T> grad{out.data ? static_cast<T*>(out.data) + at_.offsets[Problem::kGrad] : nullptr,
                      out.stride, problem_.num_classes};
    // Spans are moved down to where the output's packs are aligned.
    const int64_t begin = span * args_.spans.length + first_aligned_index(grad);
    const int64_t end = span + 1 < args_.spans.count ? begin + args_.spans.length : grad.size;
    if (kDense && !at_.is_counted()) {
      for (int64_t first = begin + team.lane * kPack<T>; first < end; first += kWarp * kPack<T>) {
        store_pack(grad, first, uncounted_pack());
      }
      return;
    }
    for_each_pack(source, begin, end, team, [&](const Pack<T>& pack, int64_t first) {
      const Pack<T> result =
          kDense || at_.is_counted() ? gradient_pack(factors, pack, first) : uncounted_pack();
      if (kDense || grad.data != nullptr) store_pack(grad, first, result);
    });
  }

 private:
  // The packs that a thread has in flight. It changes no result.
  template <class Source>
  static constexpr int kBatch = !kDense ? 1 : (std::is_same_v<Source, Row<const T>> ? 4 : 2);

  // Calls `visit(pack, first)` for this lane's packs that begin in [begin, end).
  template <class Source, class Visitor>
  __device__ void for_each_pack(const Source& source, int64_t begin, int64_t end, const Team& team,
                                const Visitor& visit) const {
    const int step = (kDense ? kWarp : team.size) * kPack<T>;
    const auto length = static_cast<int>(end - begin);
#pragma unroll 1
    for (int offset = team.lane * kPack<T>; offset < length; offset += kBatch<Source> * step) {
      Pack<T> packs[kBatch<Source>] = {};
      if (kDense || at_.is_counted()) load_packs(source, begin + offset, step, padding(), packs);
#pragma unroll
      for (int k = 0; k < kBatch<Source>; ++k) {
        if (offset + k * step < length) visit(packs[k], begin + (offset + k * step));
      }
    }
  }

  __device__ bool has_cap() const { return args_.rules.map.has_cap(); }

  __device__ Real saved(int field) const {
    return static_cast<const Real*>(
        problem_.stats_in)[field * problem_.positions.count + at_.index];
  }

  __device__ Real exp_below(Real key, Real max) const {
    return fast_exp2((key - max) * args_.rules.map.slope_log2);
  }

  // The weights of a pack's classes, and the spread target's mass on them; 0 outside the row.
  __device__ void load_spread(int64_t first, Real (&weights)[kPack<T>],
                              Real (&mass)[kPack<T>]) const {
    const int64_t size = problem_.num_classes;
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) {
      weights[j] = first + j >= 0 && first + j < size ? 1 : 0;
      mass[j] = 0;
    }
    if (!problem_.has_spread()) return;
    if (const auto& weight = problem_.weight; weight.data != nullptr) {
      load_numbers<T>(weight.data, weight.dtype, problem_.slice.start * weight.stride,
                      weight.stride, size, first, weights);
    }
    if (const auto& target = problem_.target; problem_.is_soft()) {
      load_numbers<T>(target.data, target.dtype, at_.offsets[Problem::kTarget], target.stride, size,
                      first, mass);
    }
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) mass[j] = args_.rules.spread_mass(weights[j], mass[j]);
  }

  __device__ void add_pack(const Pack<T>& pack, int64_t first, LaneStats<Real>& stats) const {
    Real keys[kPack<T>];
    Real unused[kPack<T>];
    widen_pack(pack, keys);
    if (has_cap()) PackCap<T>{args_.rules.map}.apply(keys, unused);
    stats.add(keys);
    if constexpr (kDense) {
      const Real mass = args_.rules.uniform;
      if (mass == 0) return;
      if (first + kPack<T> <= problem_.num_classes) return stats.add_spread(mass, keys);
      const auto inside = static_cast<int>(problem_.num_classes - first);
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) stats.add_spread(j < inside ? mass : 0, keys[j]);
    } else if (problem_.has_spread()) {
      Real weights[kPack<T>];
      Real mass[kPack<T>];
      load_spread(first, weights, mass);
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) stats.add_spread(mass[j], keys[j]);
    }
  }

  // 0 for an ignored position and NaN for a bad id.
  __device__ Pack<T> uncounted_pack() const {
    Real values[kPack<T>];
#pragma unroll
    for (Real& value : values) value = at_.counts;
    return narrow_pack<T>(values);
  }

  // Also writes the soft target's gradient, if the call wants it.
  __device__ Pack<T> gradient_pack(const GradientFactors<Real>& factors, const Pack<T>& pack,
                                   int64_t first) const {
    Real values[kPack<T>];
    Real weights[kPack<T>];
    Real mass[kPack<T>];
    widen_pack(pack, values);
    if constexpr (!kDense) load_spread(first, weights, mass);
    const auto keys_to_gradients = [&] {
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) {
        if constexpr (!kDense) write_target_gradient(factors, first + j, values[j], weights[j]);
        const Real spread =
            kDense ? weighted(args_.rules.uniform, factors.upstream) : factors.upstream * mass[j];
        values[j] = factors.gradient.exp_factor * exp_below(values[j], factors.max) - spread;
      }
    };
    if (has_cap()) {
      Real derivatives[kPack<T>];
      PackCap<T>{args_.rules.map}.apply(values, derivatives);
      keys_to_gradients();
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) values[j] *= derivatives[j];
    } else {
      keys_to_gradients();
    }
    // A soft target's -1 and another slice's class lie outside the row, where nothing is stored.
    if (const int64_t place = at_.id - problem_.slice.start - first;
        place >= 0 && place < kPack<T>) {
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) {
        values[j] = j == static_cast<int>(place) ? factors.gradient.at_target : values[j];
      }
    }
    return narrow_pack<T>(values);
  }

  __device__ void write_target_gradient(const GradientFactors<Real>& factors, int64_t c, Real key,
                                        Real weight) const {
    const AxisTensor<void>& out = problem_.target_grad;
    if (out.data == nullptr || c < 0 || c >= problem_.num_classes) return;
    store_float(
        out.data, out.dtype, at_.offsets[Problem::kTargetGrad] + c * out.stride,
        args_.rules.target_gradient(factors.max, factors.log_sum, key, weight, factors.upstream));
  }

  __device__ void write_stats(const RowStats<Real>& stats, Real target_logit) const {
    if (problem_.stats_out == nullptr) return;
    Real* out = static_cast<Real*>(problem_.stats_out) + at_.index;
    const int64_t count = problem_.positions.count;
    out[0] = stats.max;
    out[count] = problem_.is_slice() ? stats.sum_exp_others : stats.others_or_nan();
    out[2 * count] = stats.mass;
    if (!problem_.is_slice()) return;
    out[3 * count] = stats.gap;
    out[4 * count] = target_logit;
  }

  __device__ void write_results(const PositionFacts<Real>& facts) const {
    if (at_.is_bad()) problem_.faults.report(at_.index, at_.id);
    if (problem_.loss.data == nullptr) return;
    const Real loss = weighted(at_.counts, args_.rules.loss(facts));
    if (problem_.reduces_loss()) {
      args_.losses[at_.index] = loss;
    } else {
      store_float(problem_.loss.data, problem_.loss.dtype, at_.offsets[Problem::kLoss], loss);
    }
  }

  const Args& args_;
  const Problem& problem_;
  Position<Real> at_;
};

}  // namespace logitkit::cuda
