// Log-probabilities with entropy on a GPU. A block takes a row, and reads it again from the L2
// cache for the gradient. Its size follows from the row's width alone, and so do the result's bits.
#include "core/runtime.h"
#include "rules/token_logprobs.h"

#include <algorithm>

#include "backends/cuda/pack.cuh"
#include "backends/cuda/row_stats.cuh"

namespace logitkit::cuda {
namespace {

constexpr int kMostRowThreads = 512;
// Packs that a thread has in flight.
constexpr int kBatch = 2;
// With fewer packs for each thread, joining the block costs more than the scan.
constexpr int64_t kFewestPacks = 8;
constexpr int64_t kMostBlocks = int64_t{1} << 24;

template <class Real>
struct EntropyArgs {
  TokenLogprobsProblem problem;
  LogitMap<Real> map;
};

template <class T, bool kCapped>
class EntropyRow {
 public:
  using Real = RealOf<T>;
  using Stats = EntropyStats<Real>;

  __device__ EntropyRow(const EntropyArgs<Real>& args, const TokenPosition<Real>& at)
      : map_(args.map),
        logits_{static_cast<const T*>(args.problem.tokens.logits.data) + at.logits_offset(),
                args.problem.tokens.logits.stride, args.problem.tokens.num_classes} {}

  // The statistics of the packs that this thread reads.
  __device__ Stats scan() const {
    Stats stats = Stats::empty();
    for (int64_t first = threadIdx.x * kPack<T>; first < logits_.size; first += kBatch * step()) {
      Pack<T> packs[kBatch];
      load_packs(logits_, first, step(), narrow<T>(-infinity<Real>()), packs);
#pragma unroll
      for (int k = 0; k < kBatch; ++k) add_pack(packs[k], first + k * step(), stats);
    }
    return stats;
  }

  __device__ void write_gradient(const TokenPosition<Real>& at, Real max,
                                 const EntropyGradient<Real>& gradient, const Row<T>& grad) const {
    const bool counted = at.is_counted();
    const Real filler = at.filler();
    const int64_t id = counted ? at.id() : 0;  // Any other may be too large to subtract from.
    for (int64_t first = first_aligned_index(grad) + int64_t{threadIdx.x} * kPack<T>;
         first < grad.size; first += step()) {
      Pack<T> pack[1] = {};
      if (counted) load_packs(logits_, first, step(), T{}, pack);
      const int64_t distance = id - first;
      const int place = distance >= 0 && distance < kPack<T> ? static_cast<int>(distance) : -1;
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) {
        const Real logit = widen(pack[0].of[j]);
        const Real below = max - key(logit);
        const Real power = power_at(below);
        Real value = power * gradient.constant + weighted(power, below) * gradient.linear;
        if constexpr (kCapped) value *= map_.cap_derivative(logit);
        pack[0].of[j] = narrow<T>(!counted ? filler : j == place ? gradient.at_target : value);
      }
      store_pack(grad, first, pack[0]);
    }
  }

 private:
  static __device__ int step() { return static_cast<int>(blockDim.x) * kPack<T>; }
  __device__ Real key(Real logit) const { return kCapped ? map_.capped_logit(logit) : logit; }
  __device__ Real power_at(Real below) const { return fast_exp2(-below * map_.slope_log2); }

  __device__ void add_pack(const Pack<T>& pack, int64_t first, Stats& stats) const {
    Real keys[kPack<T>];
    Real max = stats.max;
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) {
      keys[j] = key(widen(pack.of[j]));
      max = std::fmax(max, keys[j]);  // Skips NaN, which the sum then shows.
    }
    int top = -1;
    if (max > stats.max) {
#pragma unroll
      for (int j = kPack<T> - 1; j >= 0; --j) top = keys[j] == max ? j : top;
      const Real drop = max - stats.max;
      const Real factor = power_at(drop);
      // The new maximum's own term is skipped below, so +inf must turn into NaN here.
      stats = {max, factor * (1 + stats.sum_exp_others) + 0 * max,
               weighted(factor, stats.moment + drop * (1 + stats.sum_exp_others)), first + top};
    }
    const Real reference = shift_of(stats.max);
    Real sum_exp_others = 0;
    Real moment = 0;
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) {
      const Real below = reference - keys[j];
      const Real power = j == top ? Real{0} : power_at(below);
      sum_exp_others += power;
      moment += weighted(power, below);
    }
    stats.sum_exp_others += sum_exp_others;
    stats.moment += moment;
  }

  const LogitMap<Real>& map_;
  Row<const T> logits_;
};

// Thread 0 gets the block's statistics.
template <class Real>
__device__ EntropyStats<Real> join_block(const EntropyStats<Real>& own, Real slope) {
  using Stats = EntropyStats<Real>;
  __shared__ Stats of_warp[kWarp];
  const Team warp = Team::of(kWarp);
  const auto both = [slope](const Stats& a, const Stats& b) { return merge(a, b, slope); };
  const Stats joined = warp.reduce(own, both);
  if (warp.lane == 0) of_warp[threadIdx.x / kWarp] = joined;
  __syncthreads();
  const int warps = static_cast<int>(blockDim.x) / kWarp;
  if (threadIdx.x >= kWarp || warps == 1) return joined;
  return warp.reduce(warp.lane < warps ? of_warp[warp.lane] : Stats::empty(), both);
}

template <class T, bool kCapped>
__global__ void __launch_bounds__(kMostRowThreads, 1)
    entropy_rows(const __grid_constant__ EntropyArgs<RealOf<T>> args) {
  using Real = RealOf<T>;
  __shared__ Real max;
  __shared__ EntropyGradient<Real> gradient;
  const AxisTensor<void>& grad = args.problem.tokens.grad;
  for (int64_t index = blockIdx.x; index < args.problem.positions.count; index += gridDim.x) {
    const TokenPosition<Real> at(args.problem, index);
    const EntropyRow<T, kCapped> row(args, at);
    const auto stats =
        join_block(at.is_counted() ? row.scan() : EntropyStats<Real>::empty(), args.map.slope);
    if (threadIdx.x == 0) {
      at.write_results(stats, args.map);
      max = stats.max;
      if (grad.data != nullptr) gradient = at.gradient(stats, args.map);
    }
    __syncthreads();
    if (grad.data == nullptr) continue;
    row.write_gradient(at, max, gradient,
                       {static_cast<T*>(grad.data) + at.grad_offset(), grad.stride,
                        args.problem.tokens.num_classes});
  }
}

}  // namespace

void token_logprobs(Runtime& runtime, const TokenLogprobsProblem& problem) {
  const CrossEntropyProblem& tokens = problem.tokens;
  if (problem.positions.count == 0) return;
  visit_float(tokens.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const EntropyArgs<RealOf<T>> args{problem,
                                      LogitMap<RealOf<T>>::of(tokens.logit_scale, tokens.softcap)};
    const int64_t warps = ceil_div(tokens.num_classes, kFewestPacks * kPack<T> * kWarp);
    launch(runtime, args.map.has_cap() ? entropy_rows<T, true> : entropy_rows<T, false>,
           std::min(problem.positions.count, kMostBlocks),
           static_cast<int>(std::min<int64_t>(warps * kWarp, kMostRowThreads)), args);
  });
}

}  // namespace logitkit::cuda
