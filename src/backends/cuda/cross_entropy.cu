// Cross-entropy on a GPU. A row is cut into spans of a fixed size, and one team scans each, so a
// row's bits are the same whichever kernel its batch leads to.
//
//   rows of one span                 short_rows: a team does all of a position
//   dense rows, with the gradient    staged_rows: a cluster holds the row in its shared memory
//   all else                         scan_spans, finish_rows, gradient_spans: a team a span
#include "core/runtime.h"
#include "rules/cross_entropy.h"

#include <optional>

#include "backends/cuda/cluster.cuh"
#include "backends/cuda/cross_entropy_steps.cuh"
#include "backends/cuda/staged_span.cuh"

namespace logitkit::cuda {
namespace {

// A shorter row cannot fill a warp's batch of loads, and is better read a pack at a time.
constexpr int64_t kFewestDensePacks = 128;
// Several small blocks share a multiprocessor, so that some load while others compute or store.
constexpr int64_t kUsualStagedWarps = 8;
// Enough to read a million targets at speed; the last block adds up their sums.
constexpr int64_t kMostSumBlocks = 256;
constexpr int64_t kSumsPerThread = 4;

// Blocks that a multiprocessor must hold. It sets a register budget that no kernel spills from.
template <bool kDense>
constexpr int kResidentBlocks = kDense ? 3 : 2;

template <class T>
using ArgsFor = CrossEntropyArgs<RealOf<T>>;

template <class T, bool kDense>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<kDense>)
    short_rows(const __grid_constant__ ArgsFor<T> args) {
  const Problem& problem = args.problem;
  for_each_item(args.spans.rows, args.spans.team_size, [&](int64_t position, const Team& team) {
    const Steps<T, kDense> steps(args, position);
    const auto target_logit = steps.target_logit();
    const auto upstream = steps.upstream();
    const auto stats =
        problem.stats_in != nullptr ? steps.saved_stats() : steps.scan(steps.logits(), team, 0);
    const auto factors = steps.finish(stats, target_logit, upstream, team.lane == 0);
    if (!problem.wants_grads()) return;
    team.sync();  // In place, every lane must have read before any writes.
    steps.write_gradients(steps.logits(), factors, team, 0);
  });
}

constexpr int kMostStagedWarps = kResidentBlocks<true> * kBlockThreads / kWarp;
[[maybe_unused]] constexpr int kMostStagedThreads = kMostStagedWarps * kWarp;

// A warp takes a span. Shared memory holds the block's spans, and then the statistics of all the
// row's spans.
template <class T>
__global__ void __launch_bounds__(kMostStagedThreads, 1)
    staged_rows(const __grid_constant__ ArgsFor<T> args) {
  Cluster::announce_start();
  const Team warp = Team::of(kWarp);
  const Steps<T, true> steps(args, Cluster::index());
  const int span = Cluster::thread() / kWarp;
  const bool has_span = span < args.spans.count;
  uint4* const shared = dynamic_shared<uint4>();
  auto* const parts =
      reinterpret_cast<RowStats<RealOf<T>>*>(shared + blockDim.x / kWarp * kStagedPacks);
  StagedSpan<T> staged{shared + threadIdx.x / kWarp * kStagedPacks};
  if (has_span && steps.reads_logits()) {
    staged.start(steps.logits(), span * args.spans.length, warp.lane, steps.padding());
  }
  const auto target_logit = steps.target_logit();
  const auto upstream = steps.upstream();
  staged.wait();
  const auto own = has_span ? steps.scan(staged, warp, span) : RowStats<RealOf<T>>{};

  Cluster::await_start();
  if (has_span && warp.lane < Cluster::blocks()) Cluster::in_block(parts, warp.lane)[span] = own;
  Cluster::sync();
  if (!has_span) return;
  // Each warp finishes the row for itself, which is cheaper than another barrier.
  const auto stats = merge_parts(warp, parts, args.spans.count, 1, args.rules.map.slope);
  const auto factors = steps.finish(stats, target_logit, upstream, Cluster::thread() == 0);
  steps.write_gradients(staged, factors, warp, span);
}

// Nothing if a row does not fit on the chip.
template <class T>
std::optional<Grid> staged_grid(const Runtime& runtime, const Spans& spans) {
  const KernelLimits limits = KernelLimits::of(runtime, staged_rows<T>);
  const int64_t blocks =
      std::min<int64_t>(ceil_div(spans.count, kUsualStagedWarps), limits.cluster_blocks);
  const int64_t warps = ceil_div(spans.count, blocks);
  const size_t bytes =
      warps * kStagedPacks * kPackBytes + spans.count * sizeof(RowStats<RealOf<T>>);
  if (warps > kMostStagedWarps || bytes > static_cast<size_t>(limits.shared_bytes) ||
      spans.rows * blocks > INT32_MAX) {
    return {};
  }
  return Grid{spans.rows, static_cast<int>(blocks), static_cast<int>(warps * kWarp), bytes};
}

template <class T, bool kDense>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<kDense>)
    scan_spans(const __grid_constant__ ArgsFor<T> args) {
  const Spans& spans = args.spans;
  for_each_item(spans.items(), spans.team_size, [&](int64_t item, const Team& team) {
    const Steps<T, kDense> steps(args, spans.row(item));
    const auto stats = steps.scan(steps.logits(), team, spans.index(item));
    if (team.lane == 0) args.parts[item] = stats;
  });
}

template <class T, bool kDense>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<kDense>)
    finish_rows(const __grid_constant__ ArgsFor<T> args) {
  const Spans& spans = args.spans;
  for_each_item(spans.rows, kWarp, [&](int64_t position, const Team& warp) {
    const Steps<T, kDense> steps(args, position);
    const auto stats = args.problem.stats_in != nullptr
                           ? steps.saved_stats()
                           : merge_parts(warp, args.parts + spans.first_item(position), spans.count,
                                         spans.item_stride(), args.rules.map.slope);
    if (warp.lane != 0) return;
    const auto factors = steps.finish(stats, steps.target_logit(), steps.upstream(), true);
    if (args.factors != nullptr) args.factors[position] = factors;
  });
}

template <class T, bool kDense>
__global__ void __launch_bounds__(kBlockThreads, kResidentBlocks<kDense>)
    gradient_spans(const __grid_constant__ ArgsFor<T> args) {
  const Spans& spans = args.spans;
  for_each_item(spans.items(), spans.team_size, [&](int64_t item, const Team& team) {
    const int64_t position = spans.row(item);
    const int64_t span = spans.index(item);
    const auto factors = args.factors[position];
    const Steps<T, kDense> steps(args, position);
    steps.write_gradients(steps.logits(), factors, team, span);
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
                  reduced_loss(problem, totals.loss, totals.weight));
    }
  });
}

template <class Real>
void launch_sum(Runtime& runtime, const Problem& problem, const Real* losses, LossTotals* tally) {
  const int64_t blocks = blocks_for(problem.positions.count / kSumsPerThread, kMostSumBlocks);
  launch(runtime, sum_positions<Real>, blocks, kBlockThreads,
         {problem, losses, tally, GridSum<LossTotals>::prepare(runtime, blocks)});
}

template <class T, bool kDense>
void launch_rows(Runtime& runtime, ArgsFor<T> args) {
  using Real = RealOf<T>;
  const Problem& problem = args.problem;
  const Spans& spans = args.spans;
  const int64_t positions = spans.rows;
  const auto launch_teams = [&](void (*kernel)(ArgsFor<T>), int64_t teams, int team_size) {
    launch(runtime, kernel, blocks_for(teams * team_size), kBlockThreads, args);
  };
  if (spans.count == 1) return launch_teams(short_rows<T, kDense>, positions, spans.team_size);

  const bool scans = problem.stats_in == nullptr;
  if constexpr (kDense) {
    const auto grid =
        scans && problem.wants_grads() ? staged_grid<T>(runtime, spans) : std::nullopt;
    if (grid) return launch(runtime, staged_rows<T>, *grid, args);
  }

  const int64_t items = spans.items();
  if (scans) args.parts = runtime.workspace.take<RowStats<Real>>(items);
  if (problem.wants_grads())
    args.factors = runtime.workspace.take<GradientFactors<Real>>(positions);
  if (scans) launch_teams(scan_spans<T, kDense>, items, spans.team_size);
  launch_teams(finish_rows<T, kDense>, positions, kWarp);
  if (problem.wants_grads()) launch_teams(gradient_spans<T, kDense>, items, spans.team_size);
}

template <class T>
void launch_positions(Runtime& runtime, ArgsFor<T>& args) {
  const Problem& problem = args.problem;
  args.rules = CrossEntropyRules<RealOf<T>>::of(problem);
  args.spans =
      Spans::of<T>(problem.positions.count, problem.num_classes, problem.classes_are_inner);
  const int64_t packs = ceil_div(problem.num_classes, kPack<T>);
  const bool spreads_unevenly =
      problem.is_soft() || (problem.has_spread() && problem.weight.data != nullptr);
  if (problem.logits.stride == 1 && problem.classes_are_inner && !spreads_unevenly &&
      packs >= kFewestDensePacks) {
    // float64's exponentials are slower than memory, so more loads in flight would not help it.
    return launch_rows<T, sizeof(T) <= 4>(runtime, args);
  }
  launch_rows<T, false>(runtime, args);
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
