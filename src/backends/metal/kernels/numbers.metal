// float32 functions that Metal lacks, and float64 in software.
namespace logitkit {
namespace msl {

inline uint32_t bits_of(float value) { return as_type<uint32_t>(value); }
inline float infinity() { return as_type<float>(0x7F800000U); }
inline float not_a_number() { return as_type<float>(0x7FC00000U); }

// These test the bits, which a compiler cannot assume away as it can `value != value`.
inline bool is_nan(float value) { return (bits_of(value) & 0x7FFFFFFFU) > 0x7F800000U; }
inline bool is_infinite(float value) { return (bits_of(value) & 0x7FFFFFFFU) == 0x7F800000U; }
inline bool is_minus_infinity(float value) { return bits_of(value) == 0xFF800000U; }

inline float magnitude(float value) { return as_type<float>(bits_of(value) & 0x7FFFFFFFU); }
inline float exp2_of(float x) { return metal::precise::exp2(x); }
inline float log2_e() { return 1.44269504F; }

// The factor x / (u - 1) makes up for the digits of x that the sum u lost.
inline float log1p_of(float x) {
  const float u = 1 + x;
  if (u == 1 || is_infinite(u)) return x;
  return metal::precise::log(u) * (x / (u - 1));
}

inline int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

// A float64 as its bits. Sums over positions, the gradient's scale and `compare` are float64 on the
// other devices, and these functions give the same results, except that subnormal numbers count as
// 0.
typedef uint64_t Double;

inline Double double_nan() { return 0x7FF8000000000000UL; }
inline Double double_infinity() { return 0x7FF0000000000000UL; }
inline Double double_one() { return 0x3FF0000000000000UL; }
inline Double sign_of(Double x) { return x & 0x8000000000000000UL; }
inline Double negated(Double x) { return x ^ 0x8000000000000000UL; }
// Magnitudes compare as integers do, with NaN above infinity.
inline Double without_sign(Double x) { return x & 0x7FFFFFFFFFFFFFFFUL; }
inline bool is_zero(Double x) { return without_sign(x) >> 52 == 0; }
inline bool is_finite(Double x) { return without_sign(x) < double_infinity(); }
inline bool is_double_nan(Double x) { return without_sign(x) > double_infinity(); }

// A finite x other than 0 is mantissa_of(x) * 2^exponent_of(x).
inline uint64_t mantissa_of(Double x) { return (x & 0xFFFFFFFFFFFFFUL) | 0x10000000000000UL; }
inline int exponent_of(Double x) { return static_cast<int>(without_sign(x) >> 52) - 1075; }

// Shifts right, and sets the lowest bit if any that was lost was set, so that rounding still sees
// it.
inline uint64_t shifted_with_sticky_bit(uint64_t bits, int count) {
  if (count >= 64) return bits != 0 ? 1 : 0;
  return (bits >> count) | ((bits >> count) << count != bits ? 1 : 0);
}

// Drops the lowest `count` bits, from 1 to 63, rounding to nearest and ties to even.
inline uint64_t rounded_off(uint64_t bits, int count) {
  const uint64_t kept = bits >> count;
  const uint64_t rest = bits - (kept << count);
  return kept + (rest + (kept & 1) > 1UL << (count - 1) ? 1 : 0);
}

// The float64 nearest to mantissa * 2^exponent.
inline Double make_double(Double sign, uint64_t mantissa, int exponent) {
  if (mantissa == 0) return sign;
  const uint32_t high = static_cast<uint32_t>(mantissa >> 32);
  const int zeros = high != 0 ? metal::clz(high) : 32 + metal::clz(static_cast<uint32_t>(mantissa));
  const int biased = exponent - zeros + 11 + 1075;
  if (biased <= 0) return sign;
  if (biased >= 2047) return sign | double_infinity();
  // The leading bit adds 1 to the exponent's field, and a carry out of the rounding adds another.
  return sign | ((static_cast<uint64_t>(biased - 1) << 52) + rounded_off(mantissa << zeros, 11));
}

inline Double double_of(float value) {
  const uint32_t bits = bits_of(value);
  const Double sign = static_cast<uint64_t>(bits >> 31) << 63;
  const int field = static_cast<int>(bits >> 23 & 0xFF);
  if (field == 0xFF) return is_nan(value) ? double_nan() : sign | double_infinity();
  if (field == 0) return make_double(sign, bits & 0x7FFFFF, -149);
  return sign | ((static_cast<uint64_t>(bits & 0x7FFFFFFFU) << 29) + (896UL << 52));
}

inline float float_of(Double x) {
  if (is_double_nan(x)) return not_a_number();
  const int field = exponent_of(x) + 52 + 127;
  uint64_t bits = 0x7F800000U;
  if (field <= 0) {
    bits = field < -30 ? 0 : rounded_off(mantissa_of(x), 30 - field);
  } else if (field < 0xFF) {
    bits = (static_cast<uint64_t>(field - 1) << 23) + rounded_off(mantissa_of(x), 29);
  }
  return as_type<float>(static_cast<uint32_t>(bits | sign_of(x) >> 32));
}

inline Double add(Double a, Double b) {
  const Double large = without_sign(a) < without_sign(b) ? b : a;
  const Double small = without_sign(a) < without_sign(b) ? a : b;
  if (!is_finite(large))
    return is_double_nan(large) || small == negated(large) ? double_nan() : large;
  if (is_zero(small)) return is_zero(large) ? sign_of(a & b) : large;
  if (small == negated(large)) return 0;
  const uint64_t high = mantissa_of(large) << 10;
  const uint64_t low =
      shifted_with_sticky_bit(mantissa_of(small) << 10, exponent_of(large) - exponent_of(small));
  return make_double(sign_of(large), sign_of(a ^ b) != 0 ? high - low : high + low,
                     exponent_of(large) - 10);
}

inline Double multiply(Double a, Double b) {
  const Double sign = sign_of(a ^ b);
  const bool has_zero = is_zero(a) || is_zero(b);
  if (is_double_nan(a) || is_double_nan(b)) return double_nan();
  if (!is_finite(a) || !is_finite(b)) return has_zero ? double_nan() : sign | double_infinity();
  if (has_zero) return sign;
  // The product has up to 106 bits. Each mantissa is cut at bit 26, so that no part overflows.
  const uint64_t mask = (1UL << 26) - 1;
  const uint64_t x = mantissa_of(a);
  const uint64_t y = mantissa_of(b);
  const uint64_t low = (x & mask) * (y & mask);
  const uint64_t middle = (x >> 26) * (y & mask) + (x & mask) * (y >> 26) + (low >> 26);
  const uint64_t top = (((x >> 26) * (y >> 26)) << 8) + (middle >> 18);
  const bool is_inexact = (middle & 0x3FFFF) != 0 || (low & mask) != 0;
  return make_double(sign, top | (is_inexact ? 1 : 0), exponent_of(a) + exponent_of(b) + 44);
}

inline Double divide(Double a, Double b) {
  const Double sign = sign_of(a ^ b);
  if (is_double_nan(a) || is_double_nan(b)) return double_nan();
  if (!is_finite(a) || is_zero(b))
    return !is_finite(b) || is_zero(a) ? double_nan() : sign | double_infinity();
  if (!is_finite(b) || is_zero(a)) return sign;
  uint64_t rest = mantissa_of(a);
  uint64_t quotient = 0;
  for (int bit = 0; bit < 57; ++bit) {
    const bool fits = rest >= mantissa_of(b);
    quotient = 2 * quotient + (fits ? 1 : 0);
    rest = 2 * (fits ? rest - mantissa_of(b) : rest);
  }
  return make_double(sign, quotient | (rest != 0 ? 1 : 0), exponent_of(a) - exponent_of(b) - 56);
}

}  // namespace msl
}  // namespace logitkit
