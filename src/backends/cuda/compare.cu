// Compares two tensors in one launch. The build turns fused multiply-adds off for this file.
#include "backend.h"
#include "rules/compare.h"

#include "backends/cuda/block_reduce.cuh"
#include "backends/cuda/pack.cuh"

namespace logitkit::cuda {
namespace {

constexpr int kActual = CompareProblem::kActual;
constexpr int kGolden = CompareProblem::kGolden;
// Elements that a thread takes at a time: one pack of a half type, and whole packs of the others.
constexpr int kStep = kPack<Float16>;
// Enough to fill a GPU, and few enough for the last block to sum.
constexpr int64_t kMostBlocks = 1024;

struct CompareArgs {
  CompareProblem problem;
  GridSum<Differences> sum;
  Differences* result;
};

__device__ void add_numbers(const Tolerance& tolerance, int64_t index, double actual, double golden,
                            Differences& own) {
  add_difference(own, index, difference_between(tolerance, actual, golden));
  count_non_finite(own, actual, golden);
}

__device__ Integer integer_at(const CompareProblem& problem, int side, const Offsets<2>& offsets) {
  const DType dtype = problem.dtype[side];
  return Integer::of(load_integer(problem.data[side], dtype, offsets[side]), dtype);
}

__device__ double number_at(const CompareProblem& problem, int side, const Offsets<2>& offsets) {
  if (is_integer(problem.dtype[side])) return integer_at(problem, side, offsets).value();
  return load_float<double>(problem.data[side], problem.dtype[side], offsets[side]);
}

// For two float tensors that each fold to one axis.
__global__ void __launch_bounds__(kBlockThreads)
    compare_runs(const __grid_constant__ CompareArgs args) {
  const CompareProblem& problem = args.problem;
  const int64_t count = problem.layout.count;
  Differences own{};
  for (int64_t first = grid_thread() * kStep; first < count; first += grid_threads() * kStep) {
    double numbers[2][kStep];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      load_numbers<Float16>(
          {problem.data[side], problem.dtype[side], problem.layout.strides[0][side]}, 0, count,
          first, numbers[side]);
    }
    // Past the end both sides are 0, which changes nothing.
#pragma unroll
    for (int j = 0; j < kStep; ++j) {
      add_numbers(problem.tolerance, first + j, numbers[kActual][j], numbers[kGolden][j], own);
    }
  }
  args.sum(own, [&](const Differences& total) { *args.result = total; });
}

// Threads take the same elements as in compare_runs, so a sum's bits do not depend on the layout.
__global__ void __launch_bounds__(kBlockThreads, kFewestResidentBlocks)
    compare_elements(const __grid_constant__ CompareArgs args) {
  const CompareProblem& problem = args.problem;
  const int64_t count = problem.layout.count;
  Differences own{};
  for (int64_t first = grid_thread() * kStep; first < count; first += grid_threads() * kStep) {
    for (int64_t index = first; index < first + kStep && index < count; ++index) {
      const Offsets<2> offsets = problem.layout.offsets(index);
      if (problem.both_integers()) {
        const Integer golden = integer_at(problem, kGolden, offsets);
        const double distance = integer_at(problem, kActual, offsets).distance(golden);
        add_difference(own, index, judge(problem.tolerance, distance, golden.size()));
      } else {
        add_numbers(problem.tolerance, index, number_at(problem, kActual, offsets),
                    number_at(problem, kGolden, offsets), own);
      }
    }
  }
  args.sum(own, [&](const Differences& total) { *args.result = total; });
}

}  // namespace

Differences compare(Runtime& runtime, const CompareProblem& problem) {
  const int64_t blocks = blocks_for(ceil_div(problem.layout.count, kStep), kMostBlocks);
  CompareArgs args{problem};
  Scratch::lay_out(runtime.workspace, [&](Scratch& scratch) {
    args.sum = GridSum<Differences>::take(scratch, blocks);
    args.result = scratch.take<Differences>(1);
  });
  args.sum.reset(runtime, blocks);
  const bool are_runs = problem.layout.rank == 1 && is_float(problem.dtype[kActual]) &&
                        is_float(problem.dtype[kGolden]);
  launch(runtime, are_runs ? compare_runs : compare_elements, blocks, kBlockThreads, args);
  Differences total;
  runtime.backend->download(&total, {args.result, 0}, sizeof total, runtime.stream);
  return total;
}

}  // namespace logitkit::cuda
