// The softmax family on a GPU. One team does all of a row of one span; a longer row takes three
// kernels, which scan its spans, merge their statistics and write its elements.
#include "core/runtime.h"
#include "rules/softmax.h"

#include "backends/cuda/row_stats.cuh"
#include "backends/cuda/spans.cuh"

namespace logitkit::cuda {
namespace {

// Blocks that a multiprocessor must hold. It sets a register budget that no kernel spills from.
[[maybe_unused]] constexpr int kResidentBlocks = 2;
constexpr int kPacksInFlight = 2;

template <class Real>
struct SoftmaxArgs {
  SoftmaxProblem problem;
  Spans spans;
  RowStats<Real>* parts;
  SoftmaxFactors<Real>* factors;
};

// The steps of one row.
template <class T, class Real = RealOf<T>>
class RowSteps {
 public:
  __device__ RowSteps(const SoftmaxArgs<Real>& args, int64_t row)
      : problem_(args.problem), spans_(args.spans), at_(args.problem.rows.offsets(row)) {}

  __device__ RowStats<Real> scan(const Team& team, int64_t begin) const {
    LaneStats<Real> lane(LogitMap<Real>::of(1, 0));
    const int step = team.size * kPack<T>;
    // A team's loads end with its span, unless the row ends there too.
    const int64_t end = spans_.end(begin);
    for (int64_t first = begin + team.lane * kPack<T>; first < end;
         first += kPacksInFlight * step) {
      Pack<T> packs[kPacksInFlight];
      load_packs(input(), first, step, narrow<T>(-infinity<Real>()), packs);
      Real keys[kPacksInFlight * kPack<T>];
#pragma unroll
      for (int i = 0; i < kPacksInFlight * kPack<T>; ++i) {
        keys[i] = widen(packs[i / kPack<T>].of[i % kPack<T>]);
      }
      lane.add(keys);
    }
    RowStats<Real> stats = lane.join(team, false);
    if (problem_.sums_upstream()) {
      stats.mass = team.sum(sum_upstream(team, begin, shift_of(stats.max)));
    }
    return stats;
  }

  // Also writes the row's result, if it is one of its own.
  __device__ SoftmaxFactors<Real> finish(const Team& team, const RowStats<Real>& stats) const {
    const bool infinite = must_look_for_nan(problem_, stats) &&
                          team.sum(row_has_nan(problem_, at_, team.lane, team.size) ? 1 : 0) == 0;
    const SoftmaxFactors<Real> factors = softmax_factors(problem_, at_, stats, infinite);
    if (!problem_.writes_elements() && team.lane == 0) write_row_result(problem_, at_, factors);
    return factors;
  }

  // Spans are shifted to where the output's packs are aligned, and the last takes what is left.
  __device__ void write(const Team& team, int64_t begin, const SoftmaxFactors<Real>& row) const {
    const Row<T> out{static_cast<T*>(problem_.out.data) + at_[SoftmaxProblem::kOut],
                     problem_.out.stride, problem_.size};
    const int shift = first_aligned_index(out);
    const int64_t end = spans_.end(begin) == out.size ? out.size : spans_.end(begin) + shift;
    for (int64_t first = begin + shift + team.lane * kPack<T>; first < end;
         first += team.size * kPack<T>) {
      Pack<T> x[1];
      Pack<T> g[1] = {};
      load_packs(input(), first, kPack<T>, T{}, x);
      if (problem_.sums_upstream()) load_packs(upstream(), first, kPack<T>, T{}, g);
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) {
        x[0].of[j] = narrow<T>(element(widen(x[0].of[j]), widen(g[0].of[j]), row));
      }
      store_pack(out, first, x[0]);
    }
  }

 private:
  static __device__ Real exp(Real x) {
    return fast_exp2(x * static_cast<Real>(1.4426950408889634));
  }

  __device__ Row<const T> input() const {
    return {static_cast<const T*>(problem_.input.data) + at_[SoftmaxProblem::kInput],
            problem_.input.stride, problem_.size};
  }

  __device__ Row<const T> upstream() const {
    return {static_cast<const T*>(problem_.upstream.data) + at_[SoftmaxProblem::kUpstream],
            problem_.upstream.stride, problem_.size};
  }

  __device__ Real sum_upstream(const Team& team, int64_t begin, Real reference) const {
    const bool weighted = problem_.kind == SoftmaxKind::kSoftmaxBackward;
    Real sum = 0;
    for (int64_t first = begin + team.lane * kPack<T>; first < spans_.end(begin);
         first += team.size * kPack<T>) {
      Pack<T> x[1] = {};
      Pack<T> g[1];
      load_packs(upstream(), first, kPack<T>, T{}, g);
      if (weighted) load_packs(input(), first, kPack<T>, narrow<T>(-infinity<Real>()), x);
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) {
        sum += widen(g[0].of[j]) * (weighted ? exp(widen(x[0].of[j]) - reference) : 1);
      }
    }
    return sum;
  }

  // The table of SoftmaxKind.
  __device__ Real element(Real x, Real g, const SoftmaxFactors<Real>& row) const {
    const SoftmaxKind kind = problem_.kind;
    if (kind == SoftmaxKind::kLogSoftmax) return (x - row.reference) - row.log_sum;
    const Real p = exp(x - row.reference) * row.scale;
    if (kind == SoftmaxKind::kSoftmax) return p;
    if (kind == SoftmaxKind::kSoftmaxBackward) return p * (g - row.dot);
    return kind == SoftmaxKind::kLogSoftmaxBackward ? g - p * row.dot : p * row.dot;
  }

  const SoftmaxProblem& problem_;
  const Spans& spans_;
  Offsets<SoftmaxProblem::kOperands> at_;
};

template <class T>
using SoftmaxArgsFor = SoftmaxArgs<RealOf<T>>;

template <class T>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    scan_spans(const __grid_constant__ SoftmaxArgsFor<T> args) {
  const Spans& spans = args.spans;
  for_each_item(spans.items(), spans.team_size, [&](int64_t item, const Team& team) {
    const RowSteps<T> steps(args, spans.row(item));
    const auto stats = steps.scan(team, spans.begin(item));
    if (spans.count == 1) {
      const auto factors = steps.finish(team, stats);
      if (args.problem.writes_elements()) steps.write(team, 0, factors);
    } else if (team.lane == 0) {
      args.parts[item] = stats;
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    finish_rows(const __grid_constant__ SoftmaxArgsFor<T> args) {
  using Real = RealOf<T>;
  const Spans& spans = args.spans;
  for_each_item(spans.rows, kWarp, [&](int64_t row, const Team& warp) {
    const RowStats<Real>* parts = args.parts + spans.first_item(row);
    RowStats<Real> stats = merge_parts(warp, parts, spans.count, spans.item_stride(), Real{1});
    double mass = 0;
    for (int64_t i = warp.lane; i < spans.count; i += kWarp) {
      mass += rescaled_mass(args.problem, stats.max, parts[i * spans.item_stride()]);
    }
    stats.mass = static_cast<Real>(warp.sum(mass));
    const auto factors = RowSteps<T>(args, row).finish(warp, stats);
    if (warp.lane == 0) args.factors[row] = factors;
  });
}

template <class T>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks)
    write_spans(const __grid_constant__ SoftmaxArgsFor<T> args) {
  const Spans& spans = args.spans;
  for_each_item(spans.items(), spans.team_size, [&](int64_t item, const Team& team) {
    const int64_t row = spans.row(item);
    const auto factors = args.factors[row];
    RowSteps<T>(args, row).write(team, spans.begin(item), factors);
  });
}

template <class T>
void run(Runtime& runtime, const SoftmaxProblem& problem) {
  using Real = RealOf<T>;
  const Spans spans = Spans::of<T>(problem.rows.count, problem.size, problem.axis_is_inner);
  SoftmaxArgs<Real> args{problem, spans, nullptr, nullptr};
  if (spans.count > 1) {
    args.parts = runtime.workspace.take<RowStats<Real>>(spans.items());
    args.factors = runtime.workspace.take<SoftmaxFactors<Real>>(spans.rows);
  }
  const int64_t blocks = blocks_for(spans.items() * spans.team_size);
  launch(runtime, scan_spans<T>, blocks, kBlockThreads, args);
  if (spans.count == 1) return;
  launch(runtime, finish_rows<T>, blocks_for(spans.rows * kWarp), kBlockThreads, args);
  if (problem.writes_elements()) launch(runtime, write_spans<T>, blocks, kBlockThreads, args);
}

}  // namespace

void softmax(Runtime& runtime, const SoftmaxProblem& problem) {
  visit_float(problem.input.dtype, [&](auto type) { run<decltype(type)>(runtime, problem); });
}

}  // namespace logitkit::cuda
