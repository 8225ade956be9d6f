// The steps that every cross-entropy kernel is made of: open a position, scan its classes, finish
// it, and write its gradient.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/pack.cuh"
#include "cuda/row_stats.cuh"
#include "cuda/spans.cuh"
#include "math/cross_entropy.h"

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
  const ClassTensor<const void>& weight = problem.weight;
  if (!problem.ids.is_counted(at.id)) {
    at.counts = problem.ids.is_bad(at.id) ? not_a_number<Real>() : 0;
  } else if (weight.data != nullptr) {
    at.target_weight = load_float<Real>(weight.data, weight.dtype, at.id * weight.class_stride);
  } else {
    at.target_weight = 1;
  }
  return at;
}

// kPlain leaves out soft targets, smoothing and the cap, and spends their registers on more loads.
// kBatch is the number of packs that a thread has in flight. It changes no result.
template <class T, bool kPlain, int kBatch = kPlain ? 4 : 1>
class Steps {
 public:
  using Real = RealOf<T>;
  using Args = CrossEntropyArgs<Real>;

  __device__ Steps(const Args& args, int64_t position)
      : args_(args), problem_(args.problem), at_(open_position<Real>(args.problem, position)) {}

  // To be read before any thread overwrites the row in place.
  __device__ Real target_logit() const {
    if (!at_.is_counted() || problem_.is_soft()) return 0;
    if (problem_.is_slice() && problem_.stats_in != nullptr) return saved(4);
    const int64_t c = at_.id - problem_.slice.start;
    return problem_.holds_class(c) ? widen(logits().data[c * problem_.logits.class_stride]) : 0;
  }

  // Every lane gets the statistics of one span of the row.
  __device__ RowStats<Real> scan(const Team& team, int64_t span) const {
    if (!at_.is_counted()) return {};
    const int64_t begin = span * args_.spans.length;
    const int64_t end = args_.spans.end(begin);
    const int step = team.size * kPack<T>;
    LaneStats<Real> stats(args_.rules.map);
    for (int64_t first = begin + team.lane * kPack<T>; first < end; first += kBatch * step) {
      Pack<T> packs[kBatch];
      load_packs(logits(), first, step, narrow<T>(-infinity<Real>()), packs);
#pragma unroll
      for (const Pack<T>& pack : packs) add_pack(pack, first, stats);
    }
    return stats.template join<!kPlain>(team);
  }

  __device__ RowStats<Real> saved_stats() const {
    return {saved(0), saved(1), saved(2), problem_.is_slice() ? saved(3) : 0};
  }

  // The `leader` alone writes the position's results and reports its id.
  __device__ GradientFactors<Real> finish(RowStats<Real> stats, Real target_logit,
                                          bool leader) const {
    const CrossEntropyRules<Real>& rules = args_.rules;
    if (leader) write_stats(stats, target_logit);
    stats.rest = stats.settled_rest();
    const PositionFacts<Real> facts{stats, std::log1p(stats.rest),
                                    problem_.is_soft() ? stats.max : key(target_logit),
                                    at_.target_weight};
    if (leader) write_results(facts);
    if (!problem_.wants_grads()) return {};
    const double scale = problem_.gradient_scale(args_.tally != nullptr ? args_.tally->weight : 0);
    const Real upstream =
        static_cast<Real>(problem_.upstream.load(at_.offsets[Problem::kUpstream]) * scale) *
        at_.counts;
    PositionGradient<Real> gradient =
        rules.gradient(facts, exp_below(facts.target_key, stats.max), upstream);
    if constexpr (!kPlain) gradient.at_target *= rules.map.cap_derivative(target_logit);
    return {stats.max, facts.log_sum, upstream, gradient};
  }

  // The threads numbered `lane` of `lanes` write the gradient of spans [first_span, end_span).
  __device__ void write_gradients(const GradientFactors<Real>& factors, int lane, int lanes,
                                  int64_t first_span, int64_t end_span) const {
    const ClassTensor<void>& out = problem_.grad;
    // A call that works in place and has a bad id leaves the logits as they were.
    if (problem_.guards_logits() && args_.tally != nullptr && args_.tally->bad_ids > 0) return;
    const Row<T> grad{out.data ? static_cast<T*>(out.data) + at_.offsets[Problem::kGrad] : nullptr,
                      out.class_stride, problem_.num_classes};
    // Spans are moved down to where the output's packs are aligned.
    const int shift = first_aligned_index(grad);
    const int64_t end =
        end_span < args_.spans.count ? end_span * args_.spans.length + shift : grad.size;
    const int step = lanes * kPack<T>;
    for (int64_t first = first_span * args_.spans.length + shift + lane * kPack<T>; first < end;
         first += kBatch * step) {
      Pack<T> packs[kBatch] = {};
      if (at_.is_counted()) load_packs(logits(), first, step, T{}, packs);
#pragma unroll
      for (int k = 0; k < kBatch; ++k) {
        const int64_t start = first + k * step;
        const Pack<T> result = gradient_pack(factors, packs[k], start);
        if (kPlain || grad.data != nullptr) store_pack(grad, start, result);
      }
    }
  }

 private:
  __device__ Row<const T> logits() const {
    return {static_cast<const T*>(problem_.logits.data) + at_.offsets[Problem::kLogits],
            kPlain ? 1 : problem_.logits.class_stride, problem_.num_classes};
  }

  __device__ Real saved(int field) const {
    return static_cast<const Real*>(
        problem_.stats_in)[field * problem_.positions.count + at_.index];
  }

  __device__ Real key(Real logit) const { return kPlain ? logit : args_.rules.map.key(logit); }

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
      load_numbers<T>(weight.data, weight.dtype, problem_.slice.start * weight.class_stride,
                      weight.class_stride, size, first, weights);
    }
    if (const auto& target = problem_.target; problem_.is_soft()) {
      load_numbers<T>(target.data, target.dtype, at_.offsets[Problem::kTarget], target.class_stride,
                      size, first, mass);
    }
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) mass[j] = args_.rules.spread_mass(weights[j], mass[j]);
  }

  __device__ void add_pack(const Pack<T>& pack, int64_t first, LaneStats<Real>& stats) const {
    Real keys[kPack<T>];
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) keys[j] = key(widen(pack.of[j]));
    stats.add(keys);
    if (kPlain || !problem_.has_spread()) return;
    Real weights[kPack<T>];
    Real mass[kPack<T>];
    load_spread(first, weights, mass);
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) stats.add_spread(mass[j], keys[j]);
  }

  // Also writes the soft target's gradient, if the call wants it.
  __device__ Pack<T> gradient_pack(const GradientFactors<Real>& factors, const Pack<T>& pack,
                                   int64_t first) const {
    Real values[kPack<T>];
    if (!at_.is_counted()) {
#pragma unroll
      for (Real& value : values) value = at_.counts;
      return narrow_pack(values);
    }
    Real weights[kPack<T>];
    Real mass[kPack<T>];
    if constexpr (!kPlain) load_spread(first, weights, mass);
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) {
      const Real logit = widen(pack.of[j]);
      const Real own_key = key(logit);
      values[j] = factors.gradient.exp_factor * exp_below(own_key, factors.max);
      if constexpr (!kPlain) {
        values[j] =
            (values[j] - factors.upstream * mass[j]) * args_.rules.map.cap_derivative(logit);
        write_target_gradient(factors, first + j, own_key, weights[j]);
      }
    }
    // A soft target's -1 and another slice's class lie outside the row, where nothing is stored.
    if (const int64_t place = at_.id - problem_.slice.start - first;
        place >= 0 && place < kPack<T>) {
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) {
        values[j] = j == static_cast<int>(place) ? factors.gradient.at_target : values[j];
      }
    }
    return narrow_pack(values);
  }

  static __device__ Pack<T> narrow_pack(const Real (&values)[kPack<T>]) {
    Pack<T> pack;
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) pack.of[j] = narrow<T>(values[j]);
    return pack;
  }

  __device__ void write_target_gradient(const GradientFactors<Real>& factors, int64_t c, Real key,
                                        Real weight) const {
    const ClassTensor<void>& out = problem_.target_grad;
    if (out.data == nullptr || c < 0 || c >= problem_.num_classes) return;
    store_float(
        out.data, out.dtype, at_.offsets[Problem::kTargetGrad] + c * out.class_stride,
        args_.rules.target_gradient(factors.max, factors.log_sum, key, weight, factors.upstream));
  }

  __device__ void write_stats(const RowStats<Real>& stats, Real target_logit) const {
    if (problem_.stats_out == nullptr) return;
    Real* out = static_cast<Real*>(problem_.stats_out) + at_.index;
    const int64_t count = problem_.positions.count;
    out[0] = stats.max;
    out[count] = problem_.is_slice() ? stats.rest : stats.settled_rest();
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
