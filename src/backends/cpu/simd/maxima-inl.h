// Maxima of dense arrays. Each is unspecified if an element is NaN.
//
// Halves are ordered by sign and magnitude, so 16-bit integer operations compare them with no
// conversion: as signed integers if one is positive, and in reverse if all are negative.
#if defined(LOGITKIT_CPU_SIMD_MAXIMA_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_SIMD_MAXIMA_INL_H_
#undef LOGITKIT_CPU_SIMD_MAXIMA_INL_H_
#else
#define LOGITKIT_CPU_SIMD_MAXIMA_INL_H_
#endif

#include "backends/cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// Combines the vectors that cover `count` lanes, at least one vector's worth. The last overlaps.
template <class Lane, class Combine>
HWY_INLINE Vec<Lane> fold_vectors(const Lane* values, int64_t count, const Combine& combine) {
  constexpr int64_t kN = kLanes<Lane>;
  const auto at = [=](int64_t i) LK_INLINE_LAMBDA { return hn::LoadU(Tag<Lane>(), values + i); };
  Vec<Lane> result = at(count - kN);
  int64_t i = 0;
  for (; i + 4 * kN <= count; i += 4 * kN) {
    result = combine(result,
                     combine(combine(at(i), at(i + kN)), combine(at(i + 2 * kN), at(i + 3 * kN))));
  }
  for (; i + kN < count; i += kN) result = combine(result, at(i));
  return result;
}

template <class Lane>
HWY_INLINE Vec<Lane> lane_maxima(const Lane* values, int64_t count) {
  return fold_vectors(values, count, [](auto a, auto b) LK_INLINE_LAMBDA { return hn::Max(a, b); });
}

template <class Lane>
HWY_INLINE Vec<Lane> lane_minima(const Lane* values, int64_t count) {
  return fold_vectors(values, count, [](auto a, auto b) LK_INLINE_LAMBDA { return hn::Min(a, b); });
}

// `count` is at least one whole vector of T.
template <class T>
HWY_INLINE RealOf<T> largest_of(const T* values, int64_t count) {
  if constexpr (sizeof(T) == 2) {
    const auto* bits = reinterpret_cast<const int16_t*>(values);
    int top = max_of_lanes(lane_maxima(bits, count));
    if (top < 0) top = ~max_of_lanes(hn::Not(lane_minima(bits, count)));
    return widen(T{static_cast<uint16_t>(top)});
  } else {
    return max_of_lanes(lane_maxima(values, count));
  }
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
