// The gradient of a lookup, without atomics. A term is a piece of the upstream gradient, and its
// place is the entry of the table that it is added to. Terms are sorted by place, and the threads
// at a place's first term sum all of its terms. Long runs of terms are first summed in groups.
#include "backends/cuda/launch.cuh"
#include "backends/cuda/pack.cuh"
#include "backends/cuda/radix_sort.cuh"
#include "backends/cuda/words.cuh"
#include "core/runtime.h"
#include "rules/lookup.h"
#include "rules/number.h"

namespace logitkit::cuda {
namespace {

// If the lines share their ids, a term is a row across all lines, and its sort key is its place.
// Otherwise a term is one element, and its key is line * keys_in_line() + place. Bad ids and
// padding get the place just past the table's last.
struct Arguments {
  LookupBackwardProblem problem;
  KeyedList terms;  // The values are offsets in upstream.
  int64_t columns;  // In a term.
  // For each level from 1, the sums of each whole group, in row (its first term / its size).
  void* group_sums[kGroupLevels];
  int level;  // Of the groups that this launch sums.

  __device__ int64_t keys_in_line() const { return problem.axis.size() + 1; }

  // The most whole groups that `of_level` can have. A run of terms never crosses a line.
  int64_t groups(int of_level) const {
    const int64_t size = terms_at_level(of_level);
    return problem.list.count < size ? 0 : terms.size / size;
  }
};

__global__ void __launch_bounds__(kBlockThreads) make_keys(const __grid_constant__ Arguments args) {
  const LookupBackwardProblem& problem = args.problem;
  const IdAxis& axis = problem.axis;
  for (int64_t term = grid_thread(); term < args.terms.size; term += grid_threads()) {
    const int64_t line = problem.shares_ids ? 0 : term / problem.list.count;
    const Offsets<4> first = problem.lines.offsets(line);
    const Offsets<4> at = problem.list.offsets(term - line * problem.list.count);
    const int64_t id = load_integer(axis.ids, axis.dtype, first[kIds] + at[kIds]);
    const int64_t place = place_of(axis, id);
    if (place < 0) report_id(axis, first[kPosition] + at[kPosition], id);
    const bool counts = place >= 0 && place != problem.padding;
    args.terms.keys[term] = line * args.keys_in_line() + (counts ? place : axis.size());
    args.terms.values[term] = first[kResult] + at[kResult];
  }
}

// How many terms in a row, from `term` on in the direction `step`, share its key. The search is
// exponential, so that the usual short run costs a load or two.
__device__ int64_t run_length(const KeyedList& terms, int64_t term, int step) {
  const int64_t key = terms.keys[term];
  const int64_t most = step > 0 ? terms.size - term : term + 1;
  const auto matches = [&](int64_t distance) {
    return distance < most && terms.keys[term + distance * step] == key;
  };
  int64_t leap = 1;
  while (matches(leap)) leap *= 2;
  int64_t last = leap / 2;
  for (leap /= 4; leap > 0; leap /= 2) {
    if (matches(last + leap)) last += leap;
  }
  return last + 1;
}

// The sums of the kWidth neighbouring columns that one thread owns: a pack, or a single element.
template <class T, int kWidth>
struct ColumnSums {
  using Real = RealOf<T>;

  const Arguments& args;
  int64_t column;
  Offsets<4> at;
  Real sums[kWidth] = {};

  __device__ ColumnSums(const Arguments& arguments, int64_t first_column)
      : args(arguments), column(first_column), at(arguments.problem.lines.offsets(first_column)) {}

  __device__ Real* group(int level, int64_t first_term) const {
    return static_cast<Real*>(args.group_sums[level - 1]) +
           (first_term / terms_at_level(level) * args.columns + column);
  }

  // Adds terms [term, end): whole groups of kLevel, then of each lower level.
  template <int kLevel>
  __device__ void add(int64_t term, int64_t end) {
    constexpr int64_t kTerms = terms_at_level(kLevel);
#pragma unroll 4
    for (; end - term >= kTerms; term += kTerms) {
      if constexpr (kLevel > 0) {
        const Real* part = group(kLevel, term);
#pragma unroll
        for (int j = 0; j < kWidth; ++j) sums[j] += part[j];
      } else {
        add_term(static_cast<const T*>(args.problem.upstream) +
                 (args.terms.values[term] + at[kResult]));
      }
    }
    if constexpr (kLevel > 0) add<kLevel - 1>(term, end);
  }

  __device__ void add_term(const T* from) {
    if constexpr (kWidth == 1) {
      sums[0] += widen(*from);
    } else {
      Real values[kWidth];
      widen_pack(bits_as<Pack<T>>(*reinterpret_cast<const uint4*>(from)), values);
#pragma unroll
      for (int j = 0; j < kWidth; ++j) sums[j] += values[j];
    }
  }

  __device__ void store(T* to) const {
    if constexpr (kWidth == 1) {
      *to = narrow<T>(sums[0]);
    } else {
      *reinterpret_cast<uint4*>(to) = bits_as<uint4>(narrow_pack<T>(sums));
    }
  }
};

// A group that begins among the terms [n * size, (n + 1) * size) holds the last of them. So the
// threads of each n start from that term, and search backwards for the group's first.
template <class T, int kWidth>
__global__ void __launch_bounds__(kBlockThreads, kFewestResidentBlocks)
    sum_groups(const __grid_constant__ Arguments args) {
  static_assert(kGroupLevels == 2);
  const int64_t size = terms_at_level(args.level);
  const int64_t across = args.columns / kWidth;
  for (int64_t i = grid_thread(); i < args.terms.size / size * across; i += grid_threads()) {
    const int64_t held = i / across * size + size - 1;
    const int64_t key = args.terms.keys[held];
    if (key % args.keys_in_line() == args.problem.axis.size()) continue;
    const int64_t first = held - (run_length(args.terms, held, -1) - 1) % size;
    if (first + size > args.terms.size || args.terms.keys[first + size - 1] != key) continue;
    ColumnSums<T, kWidth> own(args, i % across * kWidth);
    if (args.level == 1) {
      own.template add<0>(first, first + size);
    } else {
      own.template add<1>(first, first + size);
    }
    RealOf<T>* sums = own.group(args.level, first);
#pragma unroll
    for (int j = 0; j < kWidth; ++j) sums[j] = own.sums[j];
  }
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kBlockThreads, kFewestResidentBlocks)
    sum_places(const __grid_constant__ Arguments args) {
  const LookupBackwardProblem& problem = args.problem;
  const int64_t across = args.columns / kWidth;
  for (int64_t i = grid_thread(); i < args.terms.size * across; i += grid_threads()) {
    const int64_t term = i / across;
    const int64_t key = args.terms.keys[term];
    if (term > 0 && args.terms.keys[term - 1] == key) continue;
    const int64_t line = problem.shares_ids ? 0 : key / args.keys_in_line();
    const int64_t place = key - line * args.keys_in_line();
    if (place == problem.axis.size()) continue;
    ColumnSums<T, kWidth> own(args, (i - term * across) * kWidth);
    own.template add<kGroupLevels>(term, term + run_length(args.terms, term, 1));
    const int64_t first = problem.shares_ids ? own.at[kTable] : problem.lines.offsets(line)[kTable];
    own.store(static_cast<T*>(problem.grad) + (first + place_offset(problem.axis, place)));
  }
}

template <class T, int kWidth>
void sum_terms(Runtime& runtime, Arguments& args) {
  const int64_t across = args.columns / kWidth;
  for (args.level = 1; args.level <= kGroupLevels; ++args.level) {
    const int64_t groups = args.groups(args.level);
    if (groups == 0) break;
    launch(runtime, sum_groups<T, kWidth>, blocks_for(groups * across), kBlockThreads, args);
  }
  launch(runtime, sum_places<T, kWidth>, blocks_for(args.terms.size * across), kBlockThreads, args);
}

bool has_whole_packs(const LookupBackwardProblem& problem) {
  const Layout<4>& lines = problem.lines;
  const int64_t size = dtype_size(problem.dtype);
  Alignment alignment;
  alignment.see_address(problem.upstream).see_address(problem.grad).see(lines.inner_size() * size);
  alignment.see(lines, kResult, lines.rank - 1, size).see(lines, kTable, lines.rank - 1, size);
  alignment.see(problem.list, kResult, problem.list.rank, size);
  alignment.see(problem.axis.places, 0, problem.axis.places.rank, size);
  return problem.shares_ids && lines.inner_stride(kResult) == 1 &&
         lines.inner_stride(kTable) == 1 && alignment.bytes() == kPackBytes;
}

}  // namespace

void lookup_backward(Runtime& runtime, const LookupBackwardProblem& problem) {
  Arguments args{problem};
  clear_tensor(runtime, problem.grad, problem.dtype, problem.whole_grad);
  if (problem.list.count == 0 || problem.lines.count == 0) return;
  const int64_t own_lines = problem.shares_ids ? 1 : problem.lines.count;
  args.columns = problem.lines.count / own_lines;
  const bool sorts = !problem.ascends && problem.list.count > 1;
  radix::Pass sort{};
  Scratch::lay_out(runtime.workspace, [&](Scratch& scratch) {
    args.terms = KeyedList::take(scratch, own_lines * problem.list.count);
    if (sorts) sort = radix::Pass::first(scratch, args.terms);
    for (int level = 1; level <= kGroupLevels; ++level) {
      args.group_sums[level - 1] = scratch.take<char>(args.groups(level) * args.columns *
                                                      dtype_size(real_dtype(problem.dtype)));
    }
  });
  launch(runtime, make_keys, blocks_for(args.terms.size), kBlockThreads, args);
  if (sorts) args.terms = radix_sort(runtime, sort, own_lines * (problem.axis.size() + 1) - 1);
  visit_float(problem.dtype, [&](auto type) {
    using T = decltype(type);
    has_whole_packs(problem) ? sum_terms<T, kPack<T>>(runtime, args)
                             : sum_terms<T, 1>(runtime, args);
  });
}

}  // namespace logitkit::cuda
