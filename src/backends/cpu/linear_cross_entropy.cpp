// The fused head's steps around its matmuls, on the CPU. The matmuls take millions of operations a
// token, so of these steps only the row copies are worth vectorising and sharing among threads.
#include "rules/linear_cross_entropy.h"
#include "core/runtime.h"

#include <algorithm>

#include "backends/cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/linear_cross_entropy.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

// Two buffers of this many numbers stay in the L1 cache.
constexpr int64_t kCopyBlock = 1024;

template <class Real>
void copy_row(const RowCopy& copy, int64_t row) {
  alignas(kCacheLine) Real source[kCopyBlock];
  alignas(kCacheLine) Real sums[kCopyBlock];
  const bool reads = reads_row(copy, row);
  const InStrip from{copy.from.data, copy.from.dtype, reads ? row_offset(copy.from, row) : 0,
                     copy.from.column_stride};
  const OutStrip to{copy.to.data, copy.to.dtype, row_offset(copy.to, row), copy.to.column_stride};
  if (reads && !copy.accumulate && to.dtype == dtype_of<Real>() && to.stride == 1) {
    return copy_to_buffer(from, copy.columns, to.as<Real>());
  }
  if (!reads) std::fill_n(source, std::min(copy.columns, kCopyBlock), Real{copy.filler});
  for (int64_t begin = 0; begin < copy.columns; begin += kCopyBlock) {
    const int64_t length = std::min(kCopyBlock, copy.columns - begin);
    const OutStrip out = to.from(begin);
    const Real* values = reads ? load_block(from.from(begin), length, source) : source;
    if (copy.accumulate) {
      copy_to_buffer({out.data, out.dtype, out.offset, out.stride}, length, sums);
      for (int64_t i = 0; i < length; ++i) sums[i] += values[i];
      values = sums;
    }
    store_block(values, length, out);
  }
}

}  // namespace

void copy_row_range(const RowCopy& copy, int64_t begin, int64_t end) {
  const auto one = copy.needs_double() ? copy_row<double> : copy_row<float>;
  for (int64_t row = begin; row < end; ++row) one(copy, row);
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace logitkit::cpu {

void choose_tokens(Runtime& /*runtime*/, const TokenChoice& choice) {
  TokenTotals totals{};
  for (int64_t position = 0; position < choice.problem.positions.count; ++position) {
    const ChosenToken token = read_token(choice, position);
    choice.positions[totals.chosen] = position;
    choice.ids[totals.chosen] = token.id;
    totals = totals + token.totals;
  }
  *choice.totals = totals;
}

void copy_rows(Runtime& runtime, const RowCopy& copy) {
  const auto range = LK_SIMD_KERNEL(runtime.simd_target, copy_row_range);
  runtime.executor.for_each(copy.rows, copy.columns,
                            [&](int64_t begin, int64_t end, int) { range(copy, begin, end); });
}

void sum_tokens(Runtime& /*runtime*/, const TokenSum& sum) {
  TokenTotals totals{};
  for (int64_t token = 0; token < sum.count; ++token) totals = totals + read_results(sum, token);
  write_totals(sum, totals);
}

}  // namespace logitkit::cpu
#endif
