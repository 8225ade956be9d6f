#include "rules/compare.h"
#include "core/runtime.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/simd/dispatch.h"
#include "backends/cpu/simd/float_mode.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/compare.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "backends/cpu/simd/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

// Elements measured at a time: whole vectors, and few enough that every buffer stays in the L1
// cache and that a block's prefetches fit the processor's queue.
constexpr int64_t kBlock = 128;
constexpr int kActual = CompareProblem::kActual;
constexpr int kGolden = CompareProblem::kGolden;

// Reads elements [first, first + count) of one tensor as a whole block, padded with zeros, which
// compare equal. Blocks are cut by row-major index, so a sum's bits do not depend on the strides.
template <class Value>
const Value* read_block(const CompareProblem& problem, int side, int64_t first, int64_t count,
                        Value* buffer) {
  const Layout<2>& layout = problem.layout;
  const DType dtype = problem.dtype[side];
  const int64_t stride = layout.inner_stride(side);
  const Value* block = buffer;
  layout.for_each_run(first, first + count, [&](int64_t at, int64_t length, Offsets<2> offsets) {
    const InStrip strip{problem.data[side], dtype, offsets[side], stride};
    Value* to = buffer + (at - first);
    if constexpr (std::is_floating_point_v<Value>) {
      if (is_float(dtype)) {
        if (length == kBlock) {
          block = load_block(strip, length, to);
        } else {
          copy_to_buffer(strip, length, to);
        }
        return;
      }
    }
    if constexpr (!std::is_same_v<Value, float>) {
      visit_integer(dtype, [&](auto type) {
        const auto* from = strip.as<decltype(type)>();
        for (int64_t i = 0; i < length; ++i) to[i] = static_cast<Value>(from[i * stride]);
      });
    }
  });
  std::fill(buffer + count, buffer + kBlock, Value{});
  return block;
}

template <class Real>
HWY_INLINE Vec<double> load_wide(const Real* from) {
  if constexpr (std::is_same_v<Real, double>) {
    return load(from);
  } else {
    return hn::PromoteTo(Tag<double>(), hn::LoadU(hn::Rebind<float, Tag<double>>(), from));
  }
}

// A block's sum and maxima, lane by lane.
struct Totals {
  Vec<double> sum;
  Vec<double> max_relative;
  Vec<double> max_absolute;

  static HWY_INLINE Totals zeros() { return {splat(0.0), splat(0.0), splat(0.0)}; }

  HWY_INLINE void add(Vec<double> absolute, Vec<double> relative) {
    sum = sum + relative;
    max_relative = hn::Max(max_relative, relative);
    max_absolute = hn::Max(max_absolute, absolute);
  }

  HWY_INLINE Differences finish(int64_t mismatches) const {
    const double total = sum_of_lanes(sum);
    const bool has_nan = std::isnan(total);
    return {.relative_sum = total,
            .max_relative = has_nan ? total : max_of_lanes(max_relative),
            .max_absolute = has_nan ? total : max_of_lanes(max_absolute),
            .mismatches = mismatches};
  }
};

// The rule of rules/compare.h for finite elements, on vectors. If an element is not finite, neither
// is the result's relative_sum, and the caller measures the block again.
template <class Real>
HWY_INLINE Differences measure_finite(const Tolerance& tolerance, const Real* actual,
                                      const Real* golden) {
  const Vec<double> atol = splat(tolerance.atol);
  const Vec<double> rtol = splat(tolerance.rtol);
  Totals totals = Totals::zeros();
  size_t mismatches = 0;
  for (int64_t i = 0; i < kBlock; i += kLanes<double>) {
    const Vec<double> wanted = load_wide(golden + i);
    const Vec<double> absolute = hn::Abs(load_wide(actual + i) - wanted);
    const Vec<double> size = hn::Abs(wanted);
    totals.add(absolute, absolute / (size + splat(kRelativeErrorFloor)));
    mismatches += hn::CountTrue(Tag<double>(), hn::Gt(absolute, atol + rtol * size));
  }
  return totals.finish(static_cast<int64_t>(mismatches));
}

// The compiler vectorises the first loop. It may not reorder a sum, so the second uses vectors.
template <class Rule>
HWY_INLINE Differences measure(const Rule& difference_at) {
  double absolute[kBlock];
  double relative[kBlock];
  int64_t mismatches = 0;
  for (int64_t i = 0; i < kBlock; ++i) {
    const Difference difference = difference_at(i);
    absolute[i] = difference.absolute;
    relative[i] = difference.relative;
    mismatches += difference.mismatch ? 1 : 0;
  }
  Totals totals = Totals::zeros();
  for (int64_t i = 0; i < kBlock; i += kLanes<double>)
    totals.add(load(absolute + i), load(relative + i));
  return totals.finish(mismatches);
}

// Adds a block to `total`. The worst element is only searched for if the block has a new maximum.
template <class Rule>
HWY_INLINE void merge(Differences block, int64_t first, const Rule& difference_at,
                      Differences& total) {
  int64_t i = 0;
  if (is_worse(block.max_absolute, total.max_absolute)) {
    while (i + 1 < kBlock && is_worse(block.max_absolute, difference_at(i).absolute)) ++i;
  }
  block.worst = first + i;
  total = total + block;
}

// Copies a block with zeros in place of the infinities that both sides have, and counts those.
template <class Real>
HWY_INLINE int64_t clear_shared_infinities(const Real* actual, const Real* golden,
                                           Real (&cleared)[2][kBlock]) {
  auto count = splat(Real{0});
  for (int64_t i = 0; i < kBlock; i += kLanes<Real>) {
    const Vec<Real> own = load(actual + i);
    const Vec<Real> wanted = load(golden + i);
    const auto shared = hn::And(hn::Eq(own, wanted), hn::Eq(hn::Abs(own), splat(infinity<Real>())));
    store(hn::IfThenZeroElse(shared, own), cleared[kActual] + i);
    store(hn::IfThenZeroElse(shared, wanted), cleared[kGolden] + i);
    count = count + hn::IfThenElseZero(shared, splat(Real{1}));
  }
  return static_cast<int64_t>(sum_of_lanes(count));
}

template <class Real>
void add_block(const CompareProblem& problem, int64_t first, const Real* actual, const Real* golden,
               Differences& total) {
  const Tolerance tolerance = problem.tolerance;
  const auto difference_at = [&](int64_t i) HWY_ATTR {
    return difference_between(tolerance, actual[i], golden[i]);
  };
  // Masked logits have infinities in most blocks, so after the first one the shared infinities are
  // cleared, which keeps those blocks on the fast path.
  alignas(kCacheLine) Real cleared[2][kBlock];
  const bool is_masked = total.actual_infinities > 0;
  const int64_t shared = is_masked ? clear_shared_infinities(actual, golden, cleared) : 0;
  Differences block = measure_finite(tolerance, is_masked ? cleared[kActual] : actual,
                                     is_masked ? cleared[kGolden] : golden);
  block.actual_infinities = block.golden_infinities = shared;
  if (!std::isfinite(block.relative_sum)) {
    block = measure(difference_at);
    for (int64_t i = 0; i < kBlock; ++i) count_non_finite(block, actual[i], golden[i]);
  }
  merge(block, first, difference_at, total);
}

void add_block(const CompareProblem& problem, int64_t first, const int64_t* actual,
               const int64_t* golden, Differences& total) {
  // Most blocks of ids are equal. Equal bits mean equal values, unless the top bit is set and only
  // one of the tensors is unsigned.
  int64_t differing = 0;
  int64_t signs = 0;
  for (int64_t i = 0; i < kBlock; ++i) {
    differing |= actual[i] ^ golden[i];
    signs |= actual[i];
  }
  const DType* dtype = problem.dtype;
  const bool signs_agree = (dtype[kActual] == DType::kUInt64) == (dtype[kGolden] == DType::kUInt64);
  if (differing == 0 && (signs_agree || signs >= 0)) return;
  const auto difference_at = [&](int64_t i) HWY_ATTR {
    const Integer wanted = Integer::of(golden[i], dtype[kGolden]);
    return judge(problem.tolerance, Integer::of(actual[i], dtype[kActual]).distance(wanted),
                 wanted.size());
  };
  merge(measure(difference_at), first, difference_at, total);
}

void prefetch_block(const CompareProblem& problem, int side, int64_t first, int64_t element_bytes) {
  for (int64_t line = 0; line < kBlock * element_bytes; line += kCacheLine) {
    prefetch(problem.data[side], first * element_bytes + kPrefetchBytes + line);
  }
}

template <class Value>
Differences compare_as(const CompareProblem& problem, int64_t begin, int64_t end) {
  alignas(kCacheLine) Value buffers[2][kBlock];
  int64_t dense_bytes[2];  // The element size, or 0 for a tensor that is not contiguous.
  for (const int side : {kActual, kGolden}) {
    const bool dense = problem.layout.rank == 1 && problem.layout.inner_stride(side) == 1;
    dense_bytes[side] = dense ? dtype_size(problem.dtype[side]) : 0;
  }
  Differences total{};
  for (int64_t first = begin; first < end; first += kBlock) {
    const int64_t count = std::min(kBlock, end - first);
    prefetch_block(problem, kActual, first, dense_bytes[kActual]);
    prefetch_block(problem, kGolden, first, dense_bytes[kGolden]);
    add_block(problem, first, read_block(problem, kActual, first, count, buffers[kActual]),
              read_block(problem, kGolden, first, count, buffers[kGolden]), total);
  }
  return total;
}

}  // namespace

Differences compare_range(const CompareProblem& problem, int64_t begin, int64_t end) {
  const ExactArithmetic exact;
  if (problem.both_integers()) return compare_as<int64_t>(problem, begin, end);
  const auto fits_float = [](DType dtype) { return is_float(dtype) && dtype != DType::kFloat64; };
  return fits_float(problem.dtype[kActual]) && fits_float(problem.dtype[kGolden])
             ? compare_as<float>(problem, begin, end)
             : compare_as<double>(problem, begin, end);
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {

Differences compare(Runtime& runtime, const CompareProblem& problem) {
  // Parts are summed in order, and their size depends on the element count alone.
  constexpr int64_t kSmallestPart = 16384;
  constexpr int64_t kMostParts = 4096;
  const int64_t count = problem.layout.count;
  if (count == 0) return {};
  const int64_t part_size = kSmallestPart * ceil_div(count, kSmallestPart * kMostParts);
  const int64_t parts = ceil_div(count, part_size);
  auto* of_part = runtime.workspace.take<Differences>(parts);
  const auto kernel = LK_SIMD_KERNEL(runtime.simd_target, compare_range);
  runtime.executor.for_each(parts, 2 * part_size, [&](int64_t begin, int64_t end, int) {
    for (int64_t part = begin; part < end; ++part) {
      of_part[part] = kernel(problem, part * part_size, std::min(count, (part + 1) * part_size));
    }
  });
  Differences total{};
  for (int64_t part = 0; part < parts; ++part) total = total + of_part[part];
  return total;
}

}  // namespace logitkit::cpu
#endif
