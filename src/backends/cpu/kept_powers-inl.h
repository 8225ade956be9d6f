// The exponentials that the first pass over a long row keeps for the second.
#if defined(LOGITKIT_CPU_KEPT_POWERS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_KEPT_POWERS_INL_H_
#undef LOGITKIT_CPU_KEPT_POWERS_INL_H_
#else
#define LOGITKIT_CPU_KEPT_POWERS_INL_H_
#endif

#include <cmath>

#include "backends/cpu/row_stats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// A longer row's powers would not stay in any cache.
inline constexpr int64_t kLongestKeptRow = int64_t{1} << 19;

// exp(key - reference) for each class of a span, and for each block the reference that its powers
// were taken against, which is the maximum of its span so far. Null if nothing is kept.
template <class Real>
struct KeptRow {
  Real* powers;
  Real* references;

  static int64_t size(int64_t num_classes) {
    constexpr int64_t kLine = kCacheLine / sizeof(Real);
    return ceil_div(num_classes + ceil_div(num_classes, kBlock), kLine) * kLine;
  }

  // Position `p` in a tile's workspace, from class `begin`, which starts a block.
  static KeptRow of(Real* workspace, int64_t num_classes, int64_t p, int64_t begin) {
    if (workspace == nullptr) return {};
    Real* row = workspace + p * size(num_classes);
    return {row + begin, row + num_classes + begin / kBlock};
  }

  // Calls `visit(begin, end, rescale)` for stretches of the span's `count` powers, which `rescale`
  // turns into exp(key - max). The reference changes only where the maximum rose, so they are few.
  template <class Visitor>
  HWY_INLINE void for_each_stretch(int64_t count, Real max, Real slope,
                                   const Visitor& visit) const {
    const Pieces blocks(count, kBlock);
    for (int64_t first = 0, last = 0; first < blocks.count(); first = ++last) {
      const Real reference = references[first];
      while (last + 1 < blocks.count() && references[last + 1] == reference) ++last;
      visit(blocks.begin(first), blocks.begin(last) + blocks.length(last),
            reference == max ? 1 : std::exp(slope * (static_cast<double>(reference) - max)));
    }
  }
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
