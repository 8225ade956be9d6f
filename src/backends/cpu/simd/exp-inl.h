// Exponentials, logarithms and the soft cap on vectors. Unlike Highway's own, they keep NaN.
#if defined(LOGITKIT_CPU_SIMD_EXP_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_SIMD_EXP_INL_H_
#undef LOGITKIT_CPU_SIMD_EXP_INL_H_
#else
#define LOGITKIT_CPU_SIMD_EXP_INL_H_
#endif

#include <array>
#include <limits>
#include <numbers>

#include "backends/cpu/simd/vectors-inl.h"
#include "rules/row_stats.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

template <class Real>
inline constexpr int kMantissaBits = std::numeric_limits<Real>::digits - 1;
template <class Real>
inline constexpr int kExponentBias = std::numeric_limits<Real>::max_exponent - 1;
// Adding it rounds a small number to an integer, which then stands in the sum's lowest bits.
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

// 2^(rate * x) for x <= 0 and rate > 0. It is exactly 1 at 0, and 0 below the normal numbers.
template <class Real>
class Exp2 {
 public:
  using V = Vec<Real>;

  HWY_INLINE explicit Exp2(Real rate)
      : rate_(splat(rate)), floor_(splat(-kExponentBias<Real> / rate)) {}

  // The result is their product, which a sum can take in one fused operation.
  struct Factors {
    V whole_power;
    V fraction_power;
  };

  HWY_INLINE Factors factors(V x) const {
    const Parts parts = split(x);
    return {parts.whole_power, fraction_power(parts.fraction)};
  }

  HWY_INLINE V operator()(V x) const {
    const Factors power = factors(x);
    return power.fraction_power * power.whole_power;
  }

  struct WithMinusOne {
    V power;
    V minus_one;  // Keeps its relative accuracy near x = 0.
  };

  HWY_INLINE WithMinusOne with_minus_one(V x) const {
    const Parts parts = split(x);
    const V excess = parts.fraction * polynomial(parts.fraction, kExp2Series<Real>);
    return {hn::MulAdd(excess, parts.whole_power, parts.whole_power),
            hn::MulAdd(excess, parts.whole_power, parts.whole_power - splat(Real{1}))};
  }

 private:
  struct Parts {
    V whole_power;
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

  static HWY_INLINE V fraction_power(V f) {
    if constexpr (sizeof(Real) == 4) {
      return hn::MulAdd(polynomial(f, kExp2Fit), f, splat(Real{1}));
    } else {
      return hn::MulAdd(polynomial(f, kExp2Series<Real>), f, splat(Real{1}));
    }
  }

  V rate_;
  V floor_;
};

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

// LogitMap's cap, on vectors.
template <class Real>
class Cap {
 public:
  using V = Vec<Real>;

  struct Capped {
    V key;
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
            hn::IfThenElse(bypass, splat(Real{1}), splat(Real{4}) * e.power / (sum * sum))};
  }

 private:
  Exp2<Real> exp_;
};

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
