// Cross-entropy as a row operator, and the sums over its positions. A shard of the vocabulary takes
// the same path: one call saves its statistics, and another reads the merged ones.
#include "core/runtime.h"
#include "rules/cross_entropy.h"

#include "backends/cuda/block_reduce.cuh"
#include "backends/cuda/rows/reduce.cuh"

namespace logitkit::cuda {
namespace {

using Problem = CrossEntropyProblem;

template <class Real>
struct LossArgs {
  Problem problem;
  CrossEntropyRules<Real> rules;
  LossTotals* tally;  // Null unless problem.needs_tally().
  Real* losses;       // Null unless problem.reduces_loss().
};

template <class Real>
struct Target {
  int64_t id;   // -1 for a soft target.
  Real counts;  // 1 if the position counts, 0 if it is ignored, and NaN if its id is bad.

  // Checks the id as it loads it, so that nothing is read through a bad one.
  static __device__ Target load(const Problem& problem, int64_t offset) {
    if (problem.is_soft()) return {-1, 1};
    const int64_t id = load_integer(problem.target.data, problem.target.dtype, offset);
    if (logitkit::is_counted(problem.ids, id)) return {id, 1};
    return {id, logitkit::is_bad(problem.ids, id) ? not_a_number<Real>() : 0};
  }

  __device__ bool is_counted() const { return counts == 1; }
  __device__ bool is_bad() const { return counts != counts; }

  __device__ Real weight(const Problem& problem) const {
    const AxisTensor<const void>& weights = problem.weight;
    if (problem.is_soft() || !is_counted()) return 0;
    if (weights.data == nullptr) return 1;
    return load_float<Real>(weights.data, weights.dtype, id * weights.stride);
  }
};

// The first three are compiled for the losses of language models: long rows of stride 1 with class
// targets, and the same smoothing on every class. They keep several packs in flight in 64
// registers.
enum class Variant : uint8_t { kPlain, kSmoothed, kCapped, kGeneral };

template <class T, Variant kVariant>
class LossRow : public RowOperator<T, 1> {
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;
  static constexpr bool kMaySpread = kVariant != Variant::kPlain;
  static constexpr Cap kCap =
      kGeneral ? Cap::kUnknown : (kVariant == Variant::kCapped ? Cap::kNotSteep : Cap::kNone);

 public:
  static constexpr int kPacksInFlight = kGeneral ? 1 : 4;
  // Within 128 registers float64 would spill on sm_100.
  static constexpr int kResidentBlocks = sizeof(T) == 8 ? 1 : (kGeneral ? 2 : 4);
  static constexpr bool kWholeWarps = !kGeneral;

  using Real = RealOf<T>;
  using Values = Real[1][kPack<T>];
  using Args = LossArgs<Real>;
  enum Sum : uint8_t { kMass, kGap };  // As in RowStats.
  using Stats = OnlineStats<Real, 1, kMaySpread ? 2 : 0>;
  struct Factors {
    Real max;
    Real log_sum;
    Real upstream;
    PositionGradient<Real> gradient;
  };

  __device__ LossRow(const Args& args, int64_t position)
      : args_(args),
        problem_(args.problem),
        position_(position),
        at_(problem_.positions.offsets(position)),
        target_(Target<Real>::load(problem_, at_[Problem::kTarget])) {}

  __device__ bool is_skipped() const { return !target_.is_counted(); }
  __device__ Real filler() const { return target_.counts; }
  __device__ Real slope_log2(int /*i*/) const { return map().slope_log2; }

  __device__ Row<const T> input(int /*i*/) const {
    return row_of<const T>(problem_.logits, Problem::kLogits);
  }

  __device__ Row<T> output() const {
    if (kGeneral && problem_.grad.data == nullptr) return {};
    Row<T> grad = row_of<T>(problem_.grad, Problem::kGrad);
    // A call that works in place and has a bad id leaves the logits as they were.
    if (problem_.guards_logits() && args_.tally != nullptr && args_.tally->bad_ids > 0)
      grad.size = 0;
    return grad;
  }

  __device__ void accumulate(Stats& stats, Values& values, PackPlace place) const {
    Real(&x)[kPack<T>] = values[0];
    Real exps[kPack<T>];
    cap().apply(x);
    add_logits(*this, stats, 0, x, exps);
    if constexpr (kMaySpread) {
      if (kVariant == Variant::kSmoothed || problem_.has_spread()) add_spread(stats, x, place);
    }
  }

  __device__ void rescale([[maybe_unused]] Stats& stats, int /*i*/, [[maybe_unused]] Real max,
                          Real /*decay*/) const {
    if constexpr (kMaySpread) {
      const Real rise = scaled_gap(max, stats.max[0], map().gap_scale);
      stats.sums[kGap] += weighted(stats.sums[kMass], rise);
    }
  }

  __device__ void prepare_finish() {
    target_weight_ = target_.weight(problem_);
    if (!is_skipped() && !problem_.is_soft()) {
      const int64_t c = target_.id - problem_.slice.start;
      if (problem_.is_slice() && problem_.stats_in != nullptr) {
        target_logit_ = saved(4);
      } else if (problem_.holds_class(c)) {
        target_logit_ = widen(input(0).data[c * input(0).stride]);
      }
    }
    if (!problem_.wants_grads()) return;
    const double scale = gradient_scale(problem_, args_.tally != nullptr ? args_.tally->weight : 0);
    const double upstream = load_number(problem_.upstream, at_[Problem::kUpstream]);
    upstream_ = static_cast<Real>(upstream * scale) * target_.counts;
  }

  __device__ Factors finish(Stats scanned, const LaneGroup& /*lanes*/, bool leads) const {
    RowStats<Real> stats{};
    if (problem_.stats_in != nullptr) {
      stats = {saved(0), saved(1), saved(2), problem_.is_slice() ? saved(3) : 0};
    } else if (!is_skipped()) {
      stats = {scanned.max[0], scanned.sum_exp_others(0), kMaySpread ? scanned.sums[kMass] : 0,
               kMaySpread ? scanned.sums[kGap] : 0};
    }
    if (leads && problem_.stats_out != nullptr) save(stats);
    stats.sum_exp_others = stats.others_or_nan();
    Real capped[1] = {target_logit_};
    cap().apply(capped);
    const PositionFacts<Real> facts{stats, std::log1p(stats.sum_exp_others),
                                    problem_.is_soft() ? stats.max : capped[0], target_weight_};
    if (leads) write_loss(facts);
    if (!problem_.wants_grads()) return {};
    const Real target_exp = exp_from(stats.max, facts.target_capped_logit);
    return {stats.max, facts.log_sum, upstream_,
            position_gradient(args_.rules, facts, target_exp, upstream_)};
  }

  // Also writes a soft target's gradient, if the call wants it.
  __device__ void elements(const Factors& row, Values& values, PackPlace place) const {
    Real(&x)[kPack<T>] = values[0];
    Real weights[kPack<T>];
    Real mass[kPack<T>];
    if constexpr (kGeneral) load_spread(place.first(), weights, mass);
    const Real uniform = kMaySpread ? weighted(args_.rules.uniform, row.upstream) : 0;
    cap().backward(x, [&] {
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) {
        if constexpr (kGeneral) write_target_gradient(row, place.first() + j, x[j], weights[j]);
        const Real spread = kGeneral ? row.upstream * mass[j] : uniform;
        x[j] = row.gradient.exp_factor * exp_from(row.max, x[j]) - spread;
      }
      // A soft target's -1 and another shard's class lie outside the row, where nothing is stored.
      replace_element(x, place.distance_to(target_.id - problem_.slice.start),
                      row.gradient.at_target);
    });
  }

 private:
  template <class Stored, class Void>
  __device__ Row<Stored> row_of(const AxisTensor<Void>& tensor, int operand) const {
    const auto row = Row<Stored>::of(tensor, at_[operand], problem_.num_classes);
    return {row.data, kGeneral ? row.stride : 1, row.size};
  }

  __device__ const LogitMap<Real>& map() const { return args_.rules.map; }
  __device__ PackCap<T, kCap> cap() const { return {map()}; }
  __device__ Real exp_from(Real max, Real x) const { return fast_exp2((x - max) * slope_log2(0)); }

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
      load_numbers<T>(weight, problem_.slice.start * weight.stride, size, first, weights);
    }
    if (const auto& target = problem_.target; problem_.is_soft()) {
      load_numbers<T>(target, at_[Problem::kTarget], size, first, mass);
    }
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) mass[j] = spread_mass_of(args_.rules, weights[j], mass[j]);
  }

  __device__ void add_spread(Stats& stats, const Real (&x)[kPack<T>], PackPlace place) const {
    const Real shift = shift_of(stats.max[0]);
    const auto gap_at = [&](int j) { return scaled_gap(shift, x[j], map().gap_scale); };
    const Real uniform = args_.rules.uniform;
    const int inside = place.distance_to(problem_.num_classes);
    Real mass = 0;
    Real gap = 0;
    if (!kGeneral && inside >= kPack<T>) {
      mass = kPack<T> * uniform;
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) gap += uniform * gap_at(j);
    } else {
      Real weights[kPack<T>];
      Real masses[kPack<T>];
      if constexpr (kGeneral) load_spread(place.first(), weights, masses);
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) {
        const Real own = kGeneral ? masses[j] : (j < inside ? uniform : 0);
        mass += own;
        gap += weighted(own, gap_at(j));
      }
    }
    stats.sums[kMass] += mass;
    stats.sums[kGap] += gap;
  }

  __device__ void write_target_gradient(const Factors& row, int64_t c, Real x, Real weight) const {
    const AxisTensor<void>& out = problem_.target_grad;
    if (out.data == nullptr || !problem_.holds_class(c)) return;
    store_float(out.data, out.dtype, at_[Problem::kTargetGrad] + c * out.stride,
                soft_target_gradient(args_.rules, row.max, row.log_sum, x, weight, row.upstream));
  }

  // CrossEntropyProblem::stats_out lists the fields.
  __device__ Real saved(int field) const {
    const auto* fields = static_cast<const Real*>(problem_.stats_in);
    return fields[field * problem_.positions.count + position_];
  }

  __device__ void save(const RowStats<Real>& stats) const {
    Real* out = static_cast<Real*>(problem_.stats_out) + position_;
    const int64_t count = problem_.positions.count;
    out[0] = stats.max;
    out[count] = problem_.is_slice() ? stats.sum_exp_others : stats.others_or_nan();
    out[2 * count] = stats.mass;
    if (!problem_.is_slice()) return;
    out[3 * count] = stats.gap;
    out[4 * count] = target_logit_;
  }

  __device__ void write_loss(const PositionFacts<Real>& facts) const {
    if (target_.is_bad()) problem_.faults.report(position_, target_.id);
    if (problem_.loss.data == nullptr) return;
    const Real loss = weighted(target_.counts, position_loss<Real>(args_.rules, facts));
    if (problem_.reduces_loss()) {
      args_.losses[position_] = loss;
    } else {
      store_float(problem_.loss.data, problem_.loss.dtype, at_[Problem::kLoss], loss);
    }
  }

  const Args& args_;
  const Problem& problem_;
  int64_t position_;
  Offsets<Problem::kOperands> at_;
  Target<Real> target_;
  Real target_weight_ = 0;
  Real target_logit_ = 0;
  Real upstream_ = 0;  // d result / d this position's loss, times the logit scale.
};

template <class Real>
struct SumArgs {
  Problem problem;
  const Real* losses;  // Null before they exist.
  LossTotals* tally;   // Receives the sums. If it is null, they become the reduced loss.
  GridSum<LossTotals> grid_sum;
};

// Its grid is small. Without the second bound, nvcc spills on sm_120 to fit more blocks.
template <class Real>
__global__ void __launch_bounds__(kBlockThreads, 2)
    sum_positions(const __grid_constant__ SumArgs<Real> args) {
  const Problem& problem = args.problem;
  LossTotals own{};
  for (int64_t index = grid_thread(); index < problem.positions.count; index += grid_threads()) {
    const auto target =
        Target<Real>::load(problem, offset_of(problem.positions, Problem::kTarget, index));
    own = own + LossTotals{args.losses != nullptr ? args.losses[index] : 0, target.weight(problem),
                           target.is_bad() ? 1 : 0};
  }
  args.grid_sum(own, [&](const LossTotals& totals) {
    if (args.tally != nullptr) {
      *args.tally = totals;
    } else {
      store_float(problem.loss.data, problem.loss.dtype, 0,
                  reduced_loss(problem, totals.loss, totals.weight));
    }
  });
}

template <class T, Variant kVariant, class Real = RealOf<T>>
void run(Runtime& runtime, const Problem& problem, const CrossEntropyRules<Real>& rules) {
  const int64_t positions = problem.positions.count;
  const Spans spans = Spans::of<T>(positions, problem.num_classes, problem.classes_are_inner);
  RowReduction<LossRow<T, kVariant>> rows(
      runtime, {{problem, rules}, spans, problem.stats_in == nullptr, problem.wants_grads()},
      problem.logits.stride == 1);
  LossArgs<Real>& args = rows.args.op;
  // A thread sums four positions or more, and 256 blocks read a million targets at full speed.
  const int64_t sum_blocks = blocks_for(positions / 4, 256);
  const bool sums = problem.needs_tally() || problem.reduces_loss();
  GridSum<LossTotals> grid_sum{};
  Scratch::lay_out(runtime.workspace, [&](Scratch& scratch) {
    rows.take(scratch);
    if (sums) grid_sum = GridSum<LossTotals>::take(scratch, sum_blocks);
    if (problem.needs_tally()) args.tally = scratch.take<LossTotals>(1);
    if (problem.reduces_loss()) args.losses = scratch.take<Real>(positions);
  });
  const auto launch_sum = [&](const Real* losses, LossTotals* tally) {
    launch(runtime, sum_positions<Real>, sum_blocks, kBlockThreads,
           {problem, losses, tally, grid_sum});
  };
  if (sums) grid_sum.reset(runtime, sum_blocks);
  if (problem.needs_tally()) launch_sum(nullptr, args.tally);
  rows.launch_kernels();
  if (problem.reduces_loss()) launch_sum(args.losses, nullptr);
}

template <class T>
void run_best_variant(Runtime& runtime, const Problem& problem) {
  const auto rules = CrossEntropyRules<RealOf<T>>::of(problem);
  if constexpr (sizeof(T) < 8) {
    // A shorter row cannot fill a warp's four loads, and is better read a pack at a time.
    const bool is_long = ceil_div(problem.num_classes, kPack<T>) >= 4 * kWarp;
    // A smoothing whose share for each class rounds to 0 must not meet a masked class's inf.
    const bool is_even =
        !problem.has_spread() ||
        (!problem.is_soft() && problem.weight.data == nullptr && rules.uniform > 0);
    const bool is_dense = problem.classes_are_inner && problem.logits.stride == 1 &&
                          (problem.grad.data == nullptr || problem.grad.stride == 1);
    if (is_long && is_even && is_dense) {
      if (!rules.map.has_cap()) {
        return problem.has_spread() ? run<T, Variant::kSmoothed>(runtime, problem, rules)
                                    : run<T, Variant::kPlain>(runtime, problem, rules);
      }
      if (!PackCap<T>{rules.map}.is_steep())
        return run<T, Variant::kCapped>(runtime, problem, rules);
    }
  }
  run<T, Variant::kGeneral>(runtime, problem, rules);
}

}  // namespace

void cross_entropy(Runtime& runtime, const CrossEntropyProblem& problem) {
  visit_float(problem.logits.dtype,
              [&](auto type) { run_best_variant<decltype(type)>(runtime, problem); });
}

}  // namespace logitkit::cuda
