// What the difference of two elements is, and how the differences of two parts merge.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/layout.h"
#include "math/number.h"

namespace logitkit {

// CANN Bench adds it to |golden|, so that a relative error at 0 is finite.
inline constexpr double kRelativeErrorFloor = 1e-7;

struct Difference {
  double absolute;
  double relative;
  bool mismatch;
};

struct Tolerance {
  double atol;
  double rtol;
  bool equal_nan;

  LK_HOST_DEVICE Difference judge(double absolute, double golden_size) const {
    return {absolute, absolute / (golden_size + kRelativeErrorFloor),
            !(absolute <= atol + rtol * golden_size)};
  }

  LK_HOST_DEVICE Difference between(double actual, double golden) const {
    const double subtracted = actual == golden ? 0.0 : std::fabs(actual - golden);
    const double among_nans = equal_nan ? 0.0 : subtracted;
    const double beside_nan = golden != golden ? among_nans : subtracted;
    // An infinite golden value must not widen the tolerance.
    const double size = std::fabs(golden) < infinity<double>() ? std::fabs(golden) : 0.0;
    return judge(actual != actual ? beside_nan : subtracted, size);
  }
};

// Holds every int64 and every uint64.
struct Integer {
  uint64_t magnitude;
  bool negative;

  static LK_HOST_DEVICE Integer of(int64_t bits, DType dtype) {
    const bool negative = bits < 0 && dtype != DType::kUInt64;
    return {negative ? 0 - static_cast<uint64_t>(bits) : static_cast<uint64_t>(bits), negative};
  }

  LK_HOST_DEVICE double size() const { return static_cast<double>(magnitude); }
  LK_HOST_DEVICE double value() const { return negative ? -size() : size(); }

  // 0 only between equal integers, however large.
  LK_HOST_DEVICE double distance(const Integer& other) const {
    if (negative != other.negative) return size() + other.size();
    return static_cast<double>(magnitude > other.magnitude ? magnitude - other.magnitude
                                                           : other.magnitude - magnitude);
  }
};

// NaN is the largest difference.
LK_HOST_DEVICE bool is_worse(double difference, double than) {
  return than == than && !(difference <= than);
}

// Of a part of the tensors. Zeros stand for no elements.
struct Differences {
  double relative_sum;
  double max_relative;
  double max_absolute;
  int64_t worst;  // The lowest row-major index of `max_absolute`.
  int64_t mismatches;
  int64_t actual_nans;
  int64_t actual_infinities;
  int64_t golden_nans;
  int64_t golden_infinities;

  // `index` is above those added before.
  LK_HOST_DEVICE void add(int64_t index, const Difference& difference) {
    relative_sum += difference.relative;
    mismatches += difference.mismatch ? 1 : 0;
    if (is_worse(difference.relative, max_relative)) max_relative = difference.relative;
    if (is_worse(difference.absolute, max_absolute)) {
      max_absolute = difference.absolute;
      worst = index;
    }
  }

  LK_HOST_DEVICE void count_non_finite(double actual, double golden) {
    actual_nans += actual != actual ? 1 : 0;
    golden_nans += golden != golden ? 1 : 0;
    actual_infinities += std::fabs(actual) == infinity<double>() ? 1 : 0;
    golden_infinities += std::fabs(golden) == infinity<double>() ? 1 : 0;
  }

  friend LK_HOST_DEVICE Differences operator+(const Differences& a, const Differences& b) {
    const bool b_is_worst = b.worst < a.worst ? !is_worse(a.max_absolute, b.max_absolute)
                                              : is_worse(b.max_absolute, a.max_absolute);
    return {a.relative_sum + b.relative_sum,
            is_worse(b.max_relative, a.max_relative) ? b.max_relative : a.max_relative,
            b_is_worst ? b.max_absolute : a.max_absolute,
            b_is_worst ? b.worst : a.worst,
            a.mismatches + b.mismatches,
            a.actual_nans + b.actual_nans,
            a.actual_infinities + b.actual_infinities,
            a.golden_nans + b.golden_nans,
            a.golden_infinities + b.golden_infinities};
  }
};

struct CompareProblem {
  static constexpr int kActual = 0;
  static constexpr int kGolden = 1;

  const void* data[2];
  DType dtype[2];  // A float or an integer type.
  Layout<2> layout;
  Tolerance tolerance;

  LK_HOST_DEVICE bool both_integers() const {
    return is_integer(dtype[kActual]) && is_integer(dtype[kGolden]);
  }
};

}  // namespace logitkit
