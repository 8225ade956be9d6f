// What the difference of two elements is, and how the differences of two parts merge.
#pragma once

#include <cmath>
#include <cstdint>

#include "problems/compare.h"
#include "rules/number.h"

namespace logitkit {

// CANN Bench adds it to |golden|, so that a relative error at 0 is finite.
inline constexpr double kRelativeErrorFloor = 1e-7;

struct Difference {
  double absolute;
  double relative;
  bool mismatch;
};

LK_HOST_DEVICE Difference judge(const Tolerance& tolerance, double absolute, double golden_size) {
  return {absolute, absolute / (golden_size + kRelativeErrorFloor),
          !(absolute <= tolerance.atol + tolerance.rtol * golden_size)};
}

LK_HOST_DEVICE Difference difference_between(const Tolerance& tolerance, double actual,
                                             double golden) {
  const double subtracted = actual == golden ? 0.0 : std::fabs(actual - golden);
  const double among_nans = tolerance.equal_nan ? 0.0 : subtracted;
  const double beside_nan = golden != golden ? among_nans : subtracted;
  // An infinite golden value must not widen the tolerance.
  const double size = std::fabs(golden) < infinity<double>() ? std::fabs(golden) : 0.0;
  return judge(tolerance, actual != actual ? beside_nan : subtracted, size);
}

// Sign and magnitude, which hold every int64 and every uint64 exactly.
struct Integer {
  uint64_t magnitude;
  bool negative;

  static LK_HOST_DEVICE Integer of(int64_t bits, DType dtype) {
    const bool negative = bits < 0 && dtype != DType::kUInt64;
    return {negative ? 0 - static_cast<uint64_t>(bits) : static_cast<uint64_t>(bits), negative};
  }

  LK_HOST_DEVICE double size() const { return static_cast<double>(magnitude); }
  LK_HOST_DEVICE double value() const { return negative ? -size() : size(); }

  // It is 0 only for equal integers, also for those that a double cannot tell apart.
  LK_HOST_DEVICE double distance(const Integer& other) const {
    if (negative != other.negative) return size() + other.size();
    return static_cast<double>(magnitude > other.magnitude ? magnitude - other.magnitude
                                                           : other.magnitude - magnitude);
  }
};

// difference > than, where NaN counts as the largest difference.
LK_HOST_DEVICE bool is_worse(double difference, double than) {
  return than == than && !(difference <= than);
}

// Elements must be added in the order of their indices.
LK_HOST_DEVICE void add_difference(Differences& sums, int64_t index, const Difference& difference) {
  sums.relative_sum += difference.relative;
  sums.mismatches += difference.mismatch ? 1 : 0;
  if (is_worse(difference.relative, sums.max_relative)) sums.max_relative = difference.relative;
  if (is_worse(difference.absolute, sums.max_absolute)) {
    sums.max_absolute = difference.absolute;
    sums.worst = index;
  }
}

LK_HOST_DEVICE void count_non_finite(Differences& sums, double actual, double golden) {
  sums.actual_nans += actual != actual ? 1 : 0;
  sums.golden_nans += golden != golden ? 1 : 0;
  sums.actual_infinities += std::fabs(actual) == infinity<double>() ? 1 : 0;
  sums.golden_infinities += std::fabs(golden) == infinity<double>() ? 1 : 0;
}

LK_HOST_DEVICE Differences operator+(const Differences& a, const Differences& b) {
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

}  // namespace logitkit
