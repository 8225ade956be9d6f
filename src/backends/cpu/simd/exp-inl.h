// Exponentials, logarithms and the soft cap on vectors. Unlike Highway's own, they keep NaN.
#if defined(LOGITKIT_CPU_SIMD_EXP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_SIMD_EXP_INL_H_
#undef LOGITKIT_CPU_SIMD_EXP_INL_H_
#else
#define LOGITKIT_CPU_SIMD_EXP_INL_H_
#endif

#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <utility>

#include "backends/cpu/simd/vectors-inl.h"
#include "rules/row_stats.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

template <class Real>
inline constexpr int kMantissaBits = std::numeric_limits<Real>::digits - 1;
template <class Real>
inline constexpr int kExponentBias = std::numeric_limits<Real>::max_exponent - 1;
// Adding this rounds a small number to an integer, which then stands in the lowest bits of the sum.
template <class Real>
inline constexpr Real kRounder = static_cast<Real>(int64_t{3} << (kMantissaBits<Real> - 1));

template <class Real, size_t kTerms>
HWY_INLINE Vec<Real> polynomial(Vec<Real> x, const std::array<Real, kTerms>& coefficients) {
  auto sum = splat(coefficients[kTerms - 1]);
#pragma GCC unroll 16
  for (size_t i = 2; i <= kTerms; ++i) sum = hn::MulAdd(sum, x, splat(coefficients[kTerms - i]));
  return sum;
}

// The Taylor series of (2^f - 1) / f, to the last bit of Real for |f| <= 1/2.
template <class Real>
inline constexpr auto kExp2Series = [] {
  std::array<Real, sizeof(Real) == 4 ? 7 : 13> series{};
  long double term = 1;
  for (size_t i = 0; i < series.size(); ++i) {
    term *= std::numbers::ln2_v<long double> / static_cast<long double>(i + 1);
    series[i] = static_cast<Real>(term);
  }
  return series;
}();

// A minimax fit of the same, two terms shorter, that gives 2^f within 1e-7 relative.
inline constexpr std::array<float, 5> kExp2Fit = {0.693146978F, 0.240222421F, 0.0555073374F,
                                                  0.00967151277F, 0.00132647273F};

// An exponential as a product, which a sum can take in one fused multiply-add.
template <class Real>
struct ExpFactors {
  Vec<Real> coarse;
  Vec<Real> fine;
};

#if HWY_TARGET == HWY_AVX3

// AVX-512 looks 2^(i / 32) up in two registers, which leaves a polynomial of degree 2.
namespace table {

alignas(kCacheLine) inline constexpr auto kEntries = [] {
  constexpr long double kRoot = 1.02189714865411667823448013478329944L;  // 2^(1 / 32)
  std::array<float, 32> entries{};
  long double entry = 1;
  for (float& stored : entries) stored = static_cast<float>(std::exchange(entry, entry * kRoot));
  return entries;
}();

// Adding this rounds to a multiple of 1 / 32, and leaves the table's index in the lowest bits.
inline constexpr float kRounder32 = kRounder<float> / 32;

// The entry that `rounded` indexes, times 2^floor(exponent).
HWY_INLINE Vec<float> look_up(Vec<float> rounded, Vec<float> exponent) {
  const __m512 entry = _mm512_permutex2var_ps(
      load(kEntries.data()).raw, _mm512_castps_si512(rounded.raw), load(kEntries.data() + 16).raw);
  return Vec<float>{_mm512_maskz_scalef_ps(kAllLanes, entry, exponent.raw)};
}

}  // namespace table

#endif

// 2^(rate * x) for rate > 0, where that is finite. It is exactly 1 at 0. A result below the normal
// numbers is 0 (on AVX-512, under FlushToZero).
template <class Real>
class Exp2 {
 public:
  using V = Vec<Real>;

  HWY_INLINE explicit Exp2(Real rate)
      : rate_(splat(rate)), floor_(splat(-kExponentBias<Real> / rate)) {}

  HWY_INLINE ExpFactors<Real> factors(V x) const {
    const V one = splat(Real{1});
#if HWY_TARGET == HWY_AVX3
    if constexpr (sizeof(Real) == 4) {
      constexpr std::array<float, 2> kFit = {0.69315733F, 0.240226498F};  // For |f| <= 1 / 64.
      const V bounded = at_least(x, floor_);
      const V rounded = hn::MulAdd(bounded, rate_, splat(table::kRounder32));
      const V exponent = rounded - splat(table::kRounder32);
      const V f = hn::MulSub(bounded, rate_, exponent);
      return {table::look_up(rounded, exponent), hn::MulAdd(polynomial(f, kFit), f, one)};
    }
#endif
    const auto [whole, f] = split(x);
    if constexpr (sizeof(Real) == 4) {
      return {whole, hn::MulAdd(polynomial(f, kExp2Fit), f, one)};
    } else {
      return {whole, hn::MulAdd(polynomial(f, kExp2Series<Real>), f, one)};
    }
  }

  HWY_INLINE V operator()(V x) const {
    const ExpFactors<Real> e = factors(x);
    return e.coarse * e.fine;
  }

  struct WithMinusOne {
    V exp;
    V minus_one;  // exp - 1, which keeps its relative accuracy near x = 0.
  };

  HWY_INLINE WithMinusOne with_minus_one(V x) const {
    const auto [whole, f] = split(x);
    const V excess = f * polynomial(f, kExp2Series<Real>);
    return {hn::MulAdd(excess, whole, whole), hn::MulAdd(excess, whole, whole - splat(Real{1}))};
  }

 private:
  // 2^(rate * x) = whole * 2^fraction, with |fraction| <= 1 / 2.
  struct Parts {
    V whole;
    V fraction;
  };

  HWY_INLINE Parts split(V x) const {
    const V rounder = splat(kRounder<Real> + kExponentBias<Real>);
    const V bounded = at_least(x, floor_);
    const V rounded = hn::MulAdd(bounded, rate_, rounder);
    const auto exponent = lanes_as<hwy::MakeUnsigned<Real>>(rounded);
    return {lanes_as<Real>(hn::ShiftLeft<kMantissaBits<Real>>(exponent)),
            hn::MulAdd(bounded, rate_, rounder - rounded)};
  }

  V rate_;
  V floor_;
};

// 2^(rate * (x - guess)), for long loops against one guess at the maximum. It is shorter than Exp2,
// because it does not subtract the guess from each x. With the integer k = floor(rate * guess) it
// computes 2^(rate * x - k), whose exponent is one fused multiply-add, and the constant
// 2^(k - rate * guess) is folded into the polynomial. It is within 3e-6 relative up to kLargest,
// and a larger result is only known to exceed that.
template <class Real>
class GuessedExp {
 public:
  using V = Vec<Real>;

  static constexpr Real kLargest = 0x1p60;

  // Whether k is small enough to share a float with the bits that the rounding sets.
  static bool accepts(Real rate, Real guess) { return std::abs(rate * guess) <= 4096; }

  GuessedExp() = default;
  HWY_INLINE GuessedExp(Real rate, Real guess) : rate_(rate), guess_(guess) {
    const double exponent = static_cast<double>(rate) * guess;
    k_ = static_cast<Real>(std::floor(exponent));
    floor_ = (k_ - kExponentBias<Real>) / rate;
    ceiling_ = (k_ + 64) / rate;
    const double constant = kIsFolded ? std::exp2(k_ - exponent) : 1;
    for (size_t i = 0; i < kFit.size(); ++i) fit_[i] = static_cast<Real>(kFit[i] * constant);
  }

  Real guess() const { return guess_; }

  HWY_INLINE ExpFactors<Real> factors(V x) const {
    if constexpr (!kIsFolded) {
      return Exp2<Real>(rate_).factors(at_most(x, splat(ceiling_)) - splat(guess_));
    } else {
#if HWY_TARGET == HWY_AVX3
      // All three instructions round down, and they need no bounds on x.
      constexpr int kDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
      const V exponent = hn::MulSub(x, splat(rate_), splat(k_));
      const V rounded{
          _mm512_maskz_add_round_ps(kAllLanes, exponent.raw, splat(table::kRounder32).raw, kDown)};
      const V f{_mm512_maskz_reduce_ps(kAllLanes, exponent.raw, 5 << 4 | kDown)};
      return {table::look_up(rounded, exponent), polynomial(f, fit_)};
#else
      const V rounder = splat(kRounder<Real> + kExponentBias<Real> - k_);
      const V bounded = at_most(at_least(x, splat(floor_)), splat(ceiling_));
      const V rounded = hn::MulAdd(bounded, splat(rate_), rounder);
      const V f = hn::MulAdd(bounded, splat(rate_), rounder - rounded);
      return {lanes_as<Real>(hn::ShiftLeft<kMantissaBits<Real>>(lanes_as<uint32_t>(rounded))),
              polynomial(f, fit_)};
#endif
    }
  }

 private:
  // Without a fused multiply-add, rate * x would be rounded before k is subtracted.
  static constexpr bool kIsFolded = sizeof(Real) == 4 && HWY_NATIVE_FMA;
#if HWY_TARGET == HWY_AVX3
  static constexpr std::array<double, 3> kFit = {1.000000053, 0.6931165631,
                                                 0.242840622};  // 2^f on [0, 1 / 32].
#else
  static constexpr std::array<double, 5> kFit = {0.9999992614, 0.693121814, 0.2402474484,
                                                 0.05591786603,
                                                 0.00957010383};  // 2^f on [-1 / 2, 1 / 2].
#endif

  Real rate_;
  Real guess_;
  Real k_;
  Real floor_;
  Real ceiling_;
  std::array<Real, kFit.size()> fit_;
};

// shift_of in each lane.
template <class V, class Real = hn::TFromV<V>>
HWY_INLINE V shift_of_lanes(V max) {
  return hn::IfThenZeroElse(hn::Eq(max, splat(-infinity<Real>())), max);
}

// The series of 2 atanh(s) / s in s^2, to the last bit of Real for |s| <= 0.172.
template <class Real>
inline constexpr auto kAtanhSeries = [] {
  std::array<Real, sizeof(Real) == 4 ? 5 : 11> series{};
  for (size_t i = 0; i < series.size(); ++i) series[i] = Real{2} / static_cast<Real>(2 * i + 1);
  return series;
}();

// log(1 + x) for a finite x >= 0, or NaN.
template <class V, class Real = hn::TFromV<V>>
HWY_INLINE V log_one_plus(V x) {
  using Bits = hwy::MakeUnsigned<Real>;
  constexpr int kShift = kMantissaBits<Real>;
  // 1 + x = 2^k * m, with m within a factor sqrt(2) of 1.
  const V one = splat(Real{1});
  const auto biased =
      hn::ShiftRight<kShift>(lanes_as<Bits>(hn::MulAdd(x, splat(std::numbers::sqrt2_v<Real>),  //
                                                       splat(std::numbers::sqrt2_v<Real>))));
  const V power = lanes_as<Real>(hn::ShiftLeft<kShift>(biased));
  const V k = lanes_as<Real>(hn::Or(biased, lanes_as<Bits>(splat(kRounder<Real>)))) -
              splat(kRounder<Real> + kExponentBias<Real>);
  // (m - 1) / (m + 1), taken from x itself so that a tiny x loses nothing.
  const V s = (x + (one - power)) / (x + (one + power));
  return hn::MulAdd(k, splat(std::numbers::ln2_v<Real>), s * polynomial(s * s, kAtanhSeries<Real>));
}

// LogitMap::capped_logit and LogitMap::cap_derivative on vectors, for a map with a softcap.
template <class Real>
class Cap {
 public:
  using V = Vec<Real>;

  struct Capped {
    V logit;
    V derivative;
  };

  HWY_INLINE explicit Cap(const LogitMap<Real>& map)
      : exp_(2 * std::numbers::log2e_v<Real> * map.cap_rate) {}

  HWY_INLINE Capped operator()(V x) const {
    const V magnitude = hn::Abs(x);
    const auto e = exp_.with_minus_one(hn::Neg(magnitude));
    const V sum = splat(Real{2}) + e.minus_one;
    const V tanh = hn::CopySign(e.minus_one / sum, x);
    const auto bypass = hn::Eq(magnitude, splat(infinity<Real>()));
    return {hn::IfThenElse(bypass, x, tanh),
            hn::IfThenElse(bypass, splat(Real{1}), splat(Real{4}) * e.exp / (sum * sum))};
  }

 private:
  Exp2<Real> exp_;
};

// Caps `count` logits in place, and on to the end of the last vector. `derivatives` may be null.
template <class Real>
HWY_NOINLINE void apply_cap(const LogitMap<Real>& map, int64_t count, Real* logits,
                            Real* derivatives) {
  const Cap<Real> cap(map);
  for (int64_t i = 0; i < count; i += kLanes<Real>) {
    const auto capped = cap(load(logits + i));
    store(capped.logit, logits + i);
    if (derivatives != nullptr) store(capped.derivative, derivatives + i);
  }
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
