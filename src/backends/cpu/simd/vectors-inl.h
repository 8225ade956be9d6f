// Vectors of each stored type, loaded as float or double. This is the one place that makes up for
// what Highway's releases and targets disagree on: half-precision conversions, and NaN in a
// maximum.
#if defined(LOGITKIT_CPU_SIMD_VECTORS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_SIMD_VECTORS_INL_H_
#undef LOGITKIT_CPU_SIMD_VECTORS_INL_H_
#else
#define LOGITKIT_CPU_SIMD_VECTORS_INL_H_
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <cstdint>
#include <type_traits>

#include "rules/number.h"

// For a lambda in an inner loop, whose vectors would go through memory if it were called.
#undef LK_INLINE_LAMBDA
#define LK_INLINE_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class Lane>
using Tag = hn::ScalableTag<Lane>;
template <class Lane>
using Vec = hn::Vec<Tag<Lane>>;
// Every target that we compile has vectors of a fixed size.
template <class Lane>
inline constexpr int64_t kLanes = static_cast<int64_t>(hn::MaxLanes(Tag<Lane>()));

inline constexpr int64_t kCacheLine = 64;

template <class Lane>
HWY_INLINE Vec<Lane> splat(Lane value) {
  return hn::Set(Tag<Lane>(), value);
}

template <class Lane, class V>
HWY_INLINE Vec<Lane> lanes_as(V v) {
  return hn::BitCast(Tag<Lane>(), v);
}

template <class V>
HWY_INLINE hn::TFromV<V> sum_of_lanes(V v) {
  return hn::GetLane(hn::SumOfLanes(hn::DFromV<V>(), v));
}

// Unspecified if a lane is NaN.
template <class V>
HWY_INLINE hn::TFromV<V> max_of_lanes(V v) {
  return hn::GetLane(hn::MaxOfLanes(hn::DFromV<V>(), v));
}

// max(v, floor) that keeps a NaN in `v`.
template <class V>
HWY_INLINE V at_least(V v, V floor) {
#if HWY_ARCH_X86 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
  return hn::Max(floor, v);  // x86 returns the second operand when either is NaN.
#else
  return hn::IfThenElse(hn::Lt(v, floor), floor, v);
#endif
}

// min(v, ceiling) that keeps a NaN in `v`.
template <class V>
HWY_INLINE V at_most(V v, V ceiling) {
#if HWY_ARCH_X86 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
  return hn::Min(ceiling, v);
#else
  return hn::IfThenElse(hn::Gt(v, ceiling), ceiling, v);
#endif
}

#if HWY_TARGET == HWY_AVX3
// GCC 12 warns of an uninitialised vector inside some intrinsics that take no mask.
inline constexpr __mmask16 kAllLanes = 0xFFFF;
#endif

// sum + a * b in the lanes where `condition` is not 0, and `sum` in the others, where `a` may be
// infinite or NaN but `b` must be finite.
template <class V, class Real = hn::TFromV<V>>
HWY_INLINE V mul_add_unless_zero(V condition, V a, V b, V sum) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (sizeof(Real) == 4) {
    const __mmask16 mask = _mm512_cmp_ps_mask(condition.raw, _mm512_setzero_ps(), _CMP_NEQ_UQ);
    return V{_mm512_mask3_fmadd_ps(a.raw, b.raw, sum.raw, mask)};
  }
#endif
  return hn::MulAdd(hn::IfThenZeroElse(hn::Eq(condition, splat(Real{0})), a), b, sum);
}

// count + 1 in the lanes where `condition` is not 0.
template <class V, class Real = hn::TFromV<V>>
HWY_INLINE V count_unless_zero(V condition, V count) {
  const V one = splat(Real{1});
#if HWY_TARGET == HWY_AVX3
  if constexpr (sizeof(Real) == 4) {
    const __mmask16 mask = _mm512_cmp_ps_mask(condition.raw, _mm512_setzero_ps(), _CMP_NEQ_UQ);
    return V{_mm512_mask_add_ps(count.raw, mask, count.raw, one.raw)};
  }
#endif
  return count + hn::IfThenZeroElse(hn::Eq(condition, splat(Real{0})), one);
}

// The values are __builtin_prefetch's.
enum class Cache : uint8_t { kL2 = 2, kL1 = 3 };

// The address may lie outside any object: a prefetch never faults.
template <Cache kInto = Cache::kL1>
HWY_INLINE void prefetch(const void* base, int64_t byte_offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) +
                                                   static_cast<uintptr_t>(byte_offset)),
                     0, static_cast<int>(kInto));
}

namespace half {

using Bits = hn::Rebind<uint16_t, Tag<float>>;  // Half a vector wide.

// Lanes must be below 2^16.
HWY_INLINE hn::Vec<Bits> pack(Vec<uint32_t> bits) {
  return hn::DemoteTo(Bits(), lanes_as<int32_t>(bits));
}

// Rounds to bfloat16 in the upper half of each lane.
HWY_INLINE Vec<uint32_t> round_upper(Vec<float> v) {
  // Rounding could carry a NaN's payload into its sign.
  const auto bits =
      lanes_as<uint32_t>(hn::IfThenElse(hn::Eq(v, v), v, splat(not_a_number<float>())));
  return bits + splat(0x7FFFU) + hn::And(hn::ShiftRight<16>(bits), splat(1U));
}

HWY_INLINE Vec<float> decode(BFloat16 /*type*/, hn::Vec<Bits> bits) {
  return lanes_as<float>(hn::ShiftLeft<16>(hn::PromoteTo(Tag<uint32_t>(), bits)));
}

HWY_INLINE hn::Vec<Bits> encode(BFloat16 /*type*/, Vec<float> v) {
  return pack(hn::ShiftRight<16>(round_upper(v)));
}

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || \
    (HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128)

inline constexpr bool kIsNative = true;
using Native = hn::Rebind<hwy::float16_t, Tag<float>>;

HWY_INLINE Vec<float> decode(Float16 /*type*/, hn::Vec<Bits> bits) {
  return hn::PromoteTo(Tag<float>(), hn::BitCast(Native(), bits));
}

HWY_INLINE hn::Vec<Bits> encode(Float16 /*type*/, Vec<float> v) {
  return hn::BitCast(Bits(), hn::DemoteTo(Native(), v));
}

#else  // Highway's emulation loses infinities and truncates, so these follow rules/number.h.

inline constexpr bool kIsNative = false;

HWY_INLINE Vec<float> decode(Float16 /*type*/, hn::Vec<Bits> bits) {
  const auto wide = hn::PromoteTo(Tag<int32_t>(), bits);
  const auto magnitude = hn::And(wide, splat(0x7FFF));
  const auto bias =
      hn::IfThenElse(hn::Gt(magnitude, splat(0x7BFF)), splat(224 << 23), splat(112 << 23));
  const auto subnormal = hn::ConvertTo(Tag<float>(), magnitude) * splat(0x1p-24F);
  const auto result = hn::IfThenElse(hn::Lt(magnitude, splat(0x400)), lanes_as<int32_t>(subnormal),
                                     hn::ShiftLeft<13>(magnitude) + bias);
  const auto sign = hn::ShiftLeft<16>(lanes_as<uint32_t>(hn::Xor(wide, magnitude)));
  return lanes_as<float>(hn::Or(lanes_as<uint32_t>(result), sign));
}

HWY_INLINE hn::Vec<Bits> encode(Float16 /*type*/, Vec<float> v) {
  const auto magnitude = lanes_as<int32_t>(hn::Abs(v));
  const auto odd = hn::And(hn::ShiftRight<13>(magnitude), splat(1));
  const auto normal = hn::ShiftRight<13>(magnitude + splat(0xFFF - (112 << 23)) + odd);
  const auto subnormal = lanes_as<int32_t>(hn::Abs(v) + splat(0.5F)) - splat(0x3F000000);
  const auto finite = hn::IfThenElse(hn::Lt(magnitude, splat(113 << 23)), subnormal,
                                     hn::Min(normal, splat(0x7C00)));
  const auto result = hn::IfThenElse(hn::Gt(magnitude, splat(0x7F800000)), splat(0x7E00), finite);
  const auto sign = hn::And(hn::ShiftRight<16>(lanes_as<uint32_t>(v)), splat(0x8000U));
  return pack(hn::Or(lanes_as<uint32_t>(result), sign));
}

#endif

}  // namespace half

// Whether a half widens in one instruction, so that a kernel gains from reading halves directly.
inline constexpr bool kConvertsHalvesQuickly = half::kIsNative;

template <class T>
HWY_INLINE Vec<RealOf<T>> load(const T* from) {
  if constexpr (std::is_floating_point_v<T>) {
    return hn::LoadU(Tag<T>(), from);
#if HWY_TARGET == HWY_AVX3
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    // One shuffle in place of a widening and a shift, which would compete with the exponentials.
    const __m512i sources = _mm512_set_epi16(15, 0, 14, 0, 13, 0, 12, 0, 11, 0, 10, 0, 9, 0, 8, 0,
                                             7, 0, 6, 0, 5, 0, 4, 0, 3, 0, 2, 0, 1, 0, 0, 0);
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    return Vec<float>{_mm512_castsi512_ps(
        _mm512_maskz_permutexvar_epi16(0xAAAAAAAA, sources, _mm512_castsi256_si512(halves)))};
#elif HWY_TARGET == HWY_AVX2
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto halves = hn::LoadDup128(Tag<uint32_t>(), reinterpret_cast<const uint32_t*>(from));
    alignas(32) static constexpr uint32_t kUpper[] = {0x01008080, 0x03028080, 0x05048080,
                                                      0x07068080, 0x09088080, 0x0B0A8080,
                                                      0x0D0C8080, 0x0F0E8080};
    return lanes_as<float>(hn::TableLookupBytesOr0(halves, hn::Load(Tag<uint32_t>(), kUpper)));
#endif
  } else {
    return half::decode(T{}, hn::LoadU(half::Bits(), reinterpret_cast<const uint16_t*>(from)));
  }
}

template <class T>
HWY_INLINE void store(Vec<RealOf<T>> v, T* to) {
  if constexpr (std::is_floating_point_v<T>) {
    hn::StoreU(v, Tag<T>(), to);
  } else {
    hn::StoreU(half::encode(T{}, v), half::Bits(), reinterpret_cast<uint16_t*>(to));
  }
}

// Two vectors' worth of neighbouring elements.
template <class Real>
struct Pair {
  Vec<Real> first;
  Vec<Real> second;
};

// A streamed store bypasses the cache. It needs an aligned address, and hwy::FlushStream before
// another thread reads the memory.
template <class V>
HWY_INLINE void put(V v, void* to, bool stream) {
  if (stream) {
    hn::Stream(v, hn::DFromV<V>(), static_cast<hn::TFromV<V>*>(to));
  } else {
    hn::StoreU(v, hn::DFromV<V>(), static_cast<hn::TFromV<V>*>(to));
  }
}

template <class T>
HWY_INLINE Pair<RealOf<T>> load_pair(const T* from) {
  return {load(from), load(from + kLanes<RealOf<T>>)};
}

// kMayFlush allows subnormal numbers to be stored as zeros.
template <bool kMayFlush = false, class T>
HWY_INLINE void store_pair(Pair<RealOf<T>> pair, T* to, [[maybe_unused]] bool stream = false) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (kMayFlush && std::is_same_v<T, BFloat16>) {
    // One instruction in place of thirteen. It is not part of the target, hence the assembly.
    if (HWY_LIKELY(kHasAvx512Bf16)) {
      Vec<uint16_t> packed;
      asm volatile("vcvtne2ps2bf16 %1, %2, %0"
                   : "=v"(packed.raw)
                   : "v"(pair.first.raw), "v"(pair.second.raw));
      return put(packed, to, stream);
    }
  }
#endif
  if constexpr (std::is_floating_point_v<T>) {
    put(pair.first, to, stream);
    put(pair.second, to + kLanes<T>, stream);
  } else {
#if HWY_TARGET == HWY_SCALAR
    store(pair.first, to);
    store(pair.second, to + 1);
#else
    if constexpr (std::is_same_v<T, BFloat16>) {
      put(hn::ConcatOdd(Tag<uint16_t>(), lanes_as<uint16_t>(half::round_upper(pair.second)),
                        lanes_as<uint16_t>(half::round_upper(pair.first))),
          to, stream);
    } else {
      put(hn::Combine(Tag<uint16_t>(), half::encode(T{}, pair.second),
                      half::encode(T{}, pair.first)),
          to, stream);
    }
#endif
  }
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
