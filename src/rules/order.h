// How values rank: NaN above everything, -0 equal to +0, and equal values by lowest index.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/portable.h"
#include "rules/number.h"

namespace logitkit {

template <class Real>
using OrderKey = std::conditional_t<sizeof(Real) == 8, uint64_t, uint32_t>;

template <class Real>
inline constexpr OrderKey<Real> kSignBit = OrderKey<Real>{1} << (8 * sizeof(Real) - 1);

// Maps a float to an unsigned integer with the same order, as a radix sort does. It is never 0.
template <class Real>
LK_HOST_DEVICE OrderKey<Real> order_key(Real value) {
  const auto bits = bits_as<OrderKey<Real>>(value);
  const auto magnitude = bits & ~kSignBit<Real>;
  if (value != value) return ~OrderKey<Real>{0};
  return bits == magnitude ? kSignBit<Real> + magnitude : kSignBit<Real> - magnitude;
}

template <class Real>
LK_HOST_DEVICE Real value_of_key(OrderKey<Real> key) {
  return bits_as<Real>(key >= kSignBit<Real> ? key - kSignBit<Real>
                                             : (kSignBit<Real> - key) | kSignBit<Real>);
}

// An element's key and index. The all-zero value ranks below every element, so it starts a search.
struct Ranked {
  uint64_t key;
  int64_t index;

  LK_HOST_DEVICE bool is_ahead_of(const Ranked& other) const {
    return key > other.key || (key == other.key && index < other.index);
  }
};

LK_HOST_DEVICE Ranked first_of(const Ranked& a, const Ranked& b) {
  return b.is_ahead_of(a) ? b : a;
}

}  // namespace logitkit
