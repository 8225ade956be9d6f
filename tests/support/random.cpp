#include "support/random.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

namespace logitkit::test {

// SplitMix64.
uint64_t Random::bits() {
  uint64_t z = state_ += 0x9E3779B97F4A7C15U;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9U;
  z = (z ^ z >> 27) * 0x94D049BB133111EBU;
  return z ^ z >> 31;
}

double Random::uniform() { return static_cast<double>(bits() >> 11) * 0x1p-53; }

std::vector<double> Random::normals(int64_t count, double deviation) {
  std::vector<double> values(count);
  for (double& value : values) {
    const double radius = std::sqrt(-2 * std::log1p(-uniform()));
    value = deviation * radius * std::cos(2 * std::numbers::pi * uniform());
  }
  return values;
}

std::vector<int64_t> Random::integers(int64_t count, int64_t bound) {
  std::vector<int64_t> values(count);
  for (int64_t& value : values) value = below(bound);
  return values;
}

Placement Random::placement(const Dims& shape) {
  Placement placement{shape, chance(0.5) ? below(9) : 0};
  std::vector<int> inner_first(shape.size());
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  if (chance(0.3)) {
    for (int i = 1; i < shape.size(); ++i) std::swap(inner_first[i], inner_first[below(i + 1)]);
  }
  const bool irregular = chance(0.4);
  int64_t stride = irregular && chance(0.25) ? 2 : 1;
  for (const int axis : inner_first) {
    placement.strides[axis] = irregular && chance(0.2) ? -stride : stride;
    stride *= std::max<int64_t>(shape[axis], 1);
    if (irregular) stride += below(4);
  }
  return placement;
}

}  // namespace logitkit::test
