#include "support/rows.h"

#include <algorithm>
#include <cmath>

namespace logitkit::test {

AxisRows::AxisRows(const Dims& shape, int axis) : size(shape[axis]) {
  for (int i = 0; i < shape.size(); ++i) {
    if (i != axis) count *= shape[i];
    if (i > axis) inner *= shape[i];
  }
}

Dims random_shape(Random& random, int& axis) {
  const int rank = 1 + static_cast<int>(random.below(4));
  axis = static_cast<int>(random.below(rank));
  const auto size = random.pick<int64_t>({1, 2, 3, 7, 31, 32, 33, 100, 129, 300, 1031, 4100, 33000});
  int64_t room = 12000 / size;
  Dims shape;
  for (int i = 0; i < rank; ++i) {
    const int64_t other = std::clamp<int64_t>(room, 1, random.pick<int64_t>({1, 2, 5, 19, 270}));
    shape.push_back(i == axis ? size : other);
    if (i != axis) room /= other;
  }
  return shape;
}

std::vector<double> random_logits(Random& random, int64_t count) {
  std::vector<double> logits = random.normals(count, random.pick({3.0, 3.0, 0.01, 20.0}));
  const int64_t form = random.below(8);
  for (double& logit : logits) {
    if (form == 0) logit = std::round(logit);
    if (form == 1) logit = std::ldexp(logit, -static_cast<int>(random.below(140)));
  }
  if (form == 2) std::sort(logits.begin(), logits.end());
  const double masked = random.pick({0.0, 0.0, 0.0, 0.3, 0.99});
  for (double& logit : logits) {
    if (random.chance(masked)) logit = -INFINITY;
  }
  return logits;
}

}  // namespace logitkit::test
