// Log-probabilities together with entropy, as a row operator.
#include "core/runtime.h"
#include "rules/token_logprobs.h"

#include <limits>

#include "backends/cuda/rows/reduce.cuh"

namespace logitkit::cuda {
namespace {

// kWithMoments says that the problem has `moments`.
template <class T, bool kWithMoments>
class EntropyRow : public RowOperator<T, 1> {
 public:
  using Real = RealOf<T>;
  using Values = Real[1][kPack<T>];
  // kMoment is EntropyStats::moment. kLead = (1 if the id's logit is the maximum) - (the number of
  // earlier logits that equal the maximum). So it is 1 exactly if the id is the row's argmax.
  // The last two are the arguments of finish_moments.
  enum Sum : uint8_t { kMoment, kLead, kSquares, kMean };
  using Stats = OnlineStats<Real, 1, kWithMoments ? 4 : 2>;
  struct Args {
    TokenLogprobsProblem problem;
    LogitMap<Real> map;
    Real inverse_classes;
  };
  struct Factors {
    Real max;
    EntropyGradient<Real> gradient;
    MomentsGradient<Real> of_moments;
  };

  __device__ EntropyRow(const Args& args, int64_t row)
      : args_(args), tokens_(args.problem.tokens), map_(args.map), at_(args.problem, row) {}

  __device__ bool is_skipped() const { return !at_.is_counted(); }
  __device__ Real filler() const { return at_.filler(); }
  __device__ Real slope_log2(int /*i*/) const { return map_.slope_log2; }
  __device__ Row<const T> input(int /*i*/) const {
    return Row<const T>::of(tokens_.logits, at_.logits_offset(), tokens_.num_classes);
  }
  __device__ Row<T> output() const {
    return Row<T>::of(tokens_.grad, at_.grad_offset(), tokens_.num_classes);
  }

  __device__ void accumulate(Stats& stats, Values& values, PackPlace place) const {
    Real(&x)[kPack<T>] = values[0];
    Real exps[kPack<T>];
    PackCap<T>{map_}.apply(x);
    const Real ties = add_logits(*this, stats, 0, x, exps);
    Real moment = 0;
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j)
      moment += exps[j] * clamp_finite(shift_of(stats.max[0]) - x[j]);
    stats.sums[kMoment] += moment;
    if constexpr (kWithMoments) add_moments(stats, x, exps, place);
    if (const int to_id = place.distance_to(at_.id()); to_id >= kPack<T>) {
      stats.sums[kLead] -= ties;
    } else if (to_id >= 0) {
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) {
        if (j <= to_id && x[j] == stats.max[0]) stats.sums[kLead] += j == to_id ? 1 : -1;
      }
    }
  }

  static __device__ void rescale(Stats& stats, int /*i*/, Real max, Real decay) {
    Real& moment = stats.sums[kMoment];
    moment = weighted(decay, moment + (max - stats.max[0]) * stats.sum_exp(0));
    stats.sums[kLead] = 0;
    if constexpr (kWithMoments) stats.sums[kSquares] *= decay * decay;
  }

  __device__ Factors finish(Stats stats, const LaneGroup& /*lanes*/, bool leads) const {
    // The rules only compare the argmax with the id.
    const EntropyStats<Real> row{stats.max[0], stats.sum_exp_others(0), stats.sums[kMoment],
                                 stats.sums[kLead] == 1 ? at_.id() : -1};
    if (leads) at_.write_results(row, map_);
    MomentsGradient<Real> of_moments{};
    if constexpr (kWithMoments) {
      of_moments = finish_moments(args_.problem, at_.index(), row.sum_exp_others,
                                  stats.sums[kSquares], stats.sums[kMean], map_.slope, leads);
    }
    if (tokens_.grad.data == nullptr || is_skipped()) return {};
    return {row.max, at_.gradient(row, map_), of_moments};
  }

  __device__ void elements(const Factors& row, Values& values, PackPlace place) const {
    PackCap<T>{map_}.backward(values[0], [&] {
#pragma unroll
      for (Real& x : values[0]) {
        const Real below = row.max - x;
        const Real e = fast_exp2(-below * map_.slope_log2);
        x = e * row.gradient.offset + (e * clamp_finite(below)) * row.gradient.linear;
        if constexpr (kWithMoments) {
          x += e * (row.of_moments.offset + row.of_moments.square * e) + row.of_moments.constant;
        }
      }
    });
    replace_element(values[0], place.distance_to(at_.id()), row.gradient.at_target);
  }

 private:
  __device__ void add_moments(Stats& stats, const Real (&x)[kPack<T>], const Real (&exps)[kPack<T>],
                              PackPlace place) const {
    const int inside = place.distance_to(tokens_.num_classes);
    Real squares = 0;
    Real mean = 0;
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) {
      squares += exps[j] * exps[j];
      mean += j < inside ? x[j] * args_.inverse_classes : 0;
    }
    stats.sums[kSquares] += squares;
    stats.sums[kMean] += mean;
  }

  // A masked class has the distance inf and the exponential 0, whose product must be 0.
  static __device__ Real clamp_finite(Real distance) {
    return std::fmin(distance, std::numeric_limits<Real>::max());
  }

  const Args& args_;
  const CrossEntropyProblem& tokens_;
  const LogitMap<Real>& map_;
  TokenPosition<Real> at_;
};

template <class T, bool kWithMoments>
void run_rows(Runtime& runtime, const TokenLogprobsProblem& problem) {
  using Real = RealOf<T>;
  const CrossEntropyProblem& tokens = problem.tokens;
  const auto map = LogitMap<Real>::of(tokens.logit_scale, tokens.softcap);
  const Spans spans =
      Spans::of<T>(problem.positions.count, tokens.num_classes, tokens.classes_are_inner);
  RowReduction<EntropyRow<T, kWithMoments>>(
      runtime,
      {{problem, map, 1 / static_cast<Real>(tokens.num_classes)},
       spans,
       true,
       tokens.wants_grads()},
      tokens.logits.stride == 1)
      .run();
}

}  // namespace

void token_logprobs(Runtime& runtime, const TokenLogprobsProblem& problem) {
  visit_float(problem.tokens.logits.dtype, [&](auto type) {
    if (problem.moments != nullptr) return run_rows<decltype(type), true>(runtime, problem);
    run_rows<decltype(type), false>(runtime, problem);
  });
}

}  // namespace logitkit::cuda
