// Cross-entropy on a GPU. A row is cut into spans of a fixed size, and one team scans each, so a
// row's bits are the same whichever kernel its batch leads to.
//
//   rows of one span                 short_rows: a team does all of a position
//   long rows, with the gradient     long_rows: a block a row, read again from the L2 cache
//   few rows, forward, or backward   scan_spans, finish_rows, gradient_spans: a team a span
#include "cuda/cross_entropy.h"

#include "cuda/cross_entropy_steps.cuh"

namespace logitkit::cuda {
namespace {

// A shorter row cannot fill a warp's batch of loads, and is better read a pack at a time.
constexpr int64_t kFewestPlainPacks = 128;
// Spans whose statistics long_rows can hold in shared memory.
constexpr int64_t kMostSharedSpans = 256;
// With fewer rows, a block for each leaves most of a large GPU idle.
constexpr int64_t kFewestBlockRows = 64;
// Enough to read a million targets at speed; the last block adds up their sums.
constexpr int64_t kMostSumBlocks = 256;
constexpr int64_t kSumsPerThread = 4;

// Blocks that a multiprocessor must hold. It sets a register budget that no kernel spills from.
template <bool kPlain>
[[maybe_unused]] constexpr int kResidentBlocks = kPlain ? 3 : 2;

template <class T>
using ArgsFor = CrossEntropyArgs<RealOf<T>>;

template <class T, bool kPlain>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<kPlain>)
    short_rows(const __grid_constant__ ArgsFor<T> args) {
  const Problem& problem = args.problem;
  for_each_item(args.spans.rows, args.spans.team_size, [&](int64_t position, const Team& team) {
    const Steps<T, kPlain> steps(args, position);
    const auto target_logit = steps.target_logit();
    const auto stats = problem.stats_in != nullptr ? steps.saved_stats() : steps.scan(team, 0);
    const auto factors = steps.finish(stats, target_logit, team.lane == 0);
    if (!problem.wants_grads()) return;
    team.sync();  // In place, every lane must have read before any writes.
    steps.write_gradients(factors, team.lane, team.size, 0, 1);
  });
}

// Large blocks keep few rows in flight, so that they all fit in the L2 cache. The other variants
// need more registers than a block of the largest size may have.
template <class T, bool kPlain>
constexpr int kLongRowThreads = kPlain && sizeof(T) <= 4 ? kMostBlockThreads
                                                         : kMostBlockThreads / 2;

template <class T, bool kPlain>
__global__ void __launch_bounds__(kLongRowThreads<T, kPlain>, 1)
    long_rows(const __grid_constant__ ArgsFor<T> args) {
  __shared__ RowStats<RealOf<T>> parts[kMostSharedSpans];
  const Team warp = Team::of(kWarp);
  const Steps<T, kPlain, kPlain ? 2 : 1> steps(args, blockIdx.x);  // Many threads, few registers.
  const auto target_logit = steps.target_logit();
  for (int64_t span = threadIdx.x / kWarp; span < args.spans.count; span += blockDim.x / kWarp) {
    const auto stats = steps.scan(warp, span);
    if (warp.lane == 0) parts[span] = stats;
  }
  __syncthreads();
  // Each warp finishes the row for itself, which is cheaper than a second barrier.
  const auto stats = merge_parts(warp, parts, args.spans.count, 1, args.rules.map.slope);
  steps.write_gradients(steps.finish(stats, target_logit, threadIdx.x == 0),
                        static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x), 0,
                        args.spans.count);
}

template <class T, bool kPlain>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<kPlain>)
    scan_spans(const __grid_constant__ ArgsFor<T> args) {
  const Spans& spans = args.spans;
  for_each_item(spans.items(), spans.team_size, [&](int64_t item, const Team& team) {
    const auto stats = Steps<T, kPlain>(args, spans.row(item)).scan(team, spans.index(item));
    if (team.lane == 0) args.parts[item] = stats;
  });
}

template <class T, bool kPlain>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<kPlain>)
    finish_rows(const __grid_constant__ ArgsFor<T> args) {
  const Spans& spans = args.spans;
  for_each_item(spans.rows, kWarp, [&](int64_t position, const Team& warp) {
    const Steps<T, kPlain> steps(args, position);
    const auto stats = args.problem.stats_in != nullptr
                           ? steps.saved_stats()
                           : merge_parts(warp, args.parts + spans.first_item(position), spans.count,
                                         spans.item_stride(), args.rules.map.slope);
    if (warp.lane != 0) return;
    const auto factors = steps.finish(stats, steps.target_logit(), true);
    if (args.factors != nullptr) args.factors[position] = factors;
  });
}

template <class T, bool kPlain>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<kPlain>)
    gradient_spans(const __grid_constant__ ArgsFor<T> args) {
  const Spans& spans = args.spans;
  for_each_item(spans.items(), spans.team_size, [&](int64_t item, const Team& team) {
    const int64_t position = spans.row(item);
    const int64_t span = spans.index(item);
    const auto factors = args.factors[position];
    Steps<T, kPlain>(args, position).write_gradients(factors, team.lane, team.size, span, span + 1);
  });
}

template <class Real>
struct SumArgs {
  Problem problem;
  const Real* losses;  // Null before they exist.
  LossTotals* tally;   // Where the sums go; if null, they become the reduced loss.
  GridSum<LossTotals> grid_sum;
};

template <class Real>
__global__ void __launch_bounds__(kBlockThreads)
    sum_positions(const __grid_constant__ SumArgs<Real> args) {
  const Problem& problem = args.problem;
  LossTotals own{};
  for (int64_t index = grid_thread(); index < problem.positions.count; index += grid_threads()) {
    const Position<Real> at = open_position<Real>(problem, index);
    own = own + LossTotals{args.losses != nullptr ? args.losses[index] : 0, at.target_weight,
                           at.is_bad() ? 1 : 0};
  }
  args.grid_sum(own, [&](const LossTotals& totals) {
    if (args.tally != nullptr) {
      *args.tally = totals;
    } else {
      store_float(problem.loss.data, problem.loss.dtype, 0,
                  problem.reduced_loss(totals.loss, totals.weight));
    }
  });
}

template <class Real>
void launch_sum(Runtime& runtime, const Problem& problem, const Real* losses, LossTotals* tally) {
  const int64_t blocks = blocks_for(problem.positions.count / kSumsPerThread, kMostSumBlocks);
  launch(runtime, sum_positions<Real>, blocks, kBlockThreads,
         {problem, losses, tally, GridSum<LossTotals>::prepare(runtime, blocks)});
}

template <class T, bool kPlain>
void launch_rows(Runtime& runtime, ArgsFor<T> args) {
  using Real = RealOf<T>;
  const Problem& problem = args.problem;
  const Spans& spans = args.spans;
  const int64_t positions = spans.rows;
  const auto launch_teams = [&](void (*kernel)(ArgsFor<T>), int64_t teams, int team_size) {
    launch(runtime, kernel, blocks_for(teams * team_size), kBlockThreads, args);
  };
  if (spans.count == 1) return launch_teams(short_rows<T, kPlain>, positions, spans.team_size);

  const bool scans = problem.stats_in == nullptr;
  if (scans && problem.wants_grads() && problem.classes_are_inner &&
      positions >= kFewestBlockRows && spans.count <= kMostSharedSpans) {
    const int64_t rounds = ceil_div(spans.count * kWarp, kLongRowThreads<T, kPlain>);
    const auto threads = static_cast<int>(ceil_div(spans.count, rounds) * kWarp);
    return launch(runtime, long_rows<T, kPlain>, positions, threads, args);
  }

  const int64_t items = spans.items();
  if (scans) args.parts = runtime.workspace.take<RowStats<Real>>(items);
  if (problem.wants_grads())
    args.factors = runtime.workspace.take<GradientFactors<Real>>(positions);
  if (scans) launch_teams(scan_spans<T, kPlain>, items, spans.team_size);
  launch_teams(finish_rows<T, kPlain>, positions, kWarp);
  if (problem.wants_grads()) launch_teams(gradient_spans<T, kPlain>, items, spans.team_size);
}

template <class T>
void launch_positions(Runtime& runtime, ArgsFor<T>& args) {
  const Problem& problem = args.problem;
  args.rules = CrossEntropyRules<RealOf<T>>::of(problem);
  args.spans =
      Spans::of<T>(problem.positions.count, problem.num_classes, problem.classes_are_inner);
  const int64_t packs = ceil_div(problem.num_classes, kPack<T>);
  const bool plain = problem.logits.class_stride == 1 && !problem.has_spread() &&
                     !args.rules.map.has_cap() && packs >= kFewestPlainPacks;
  if (plain) {
    launch_rows<T, true>(runtime, args);
  } else {
    launch_rows<T, false>(runtime, args);
  }
}

template <class T>
void run(Runtime& runtime, const Problem& problem) {
  using Real = RealOf<T>;
  ArgsFor<T> args{.problem = problem};
  if (problem.needs_tally()) {
    args.tally = runtime.workspace.take<LossTotals>(1);
    launch_sum<Real>(runtime, problem, nullptr, args.tally);
  }
  if (problem.reduces_loss()) args.losses = runtime.workspace.take<Real>(problem.positions.count);
  if (problem.positions.count > 0) launch_positions<T>(runtime, args);
  if (problem.reduces_loss()) launch_sum<Real>(runtime, problem, args.losses, nullptr);
}

}  // namespace

void cross_entropy(Runtime& runtime, const CrossEntropyProblem& problem) {
  visit_float(problem.logits.dtype, [&](auto type) { run<decltype(type)>(runtime, problem); });
}

}  // namespace logitkit::cuda
