// Seeded choices for property tests, the same with every standard library.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <vector>

#include "support/tensor.h"

namespace logitkit::test {

class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t bits();
  int64_t below(int64_t bound) { return static_cast<int64_t>(bits() % bound); }
  double uniform();  // In [0, 1).
  bool chance(double probability) { return uniform() < probability; }
  std::vector<double> normals(int64_t count, double deviation);
  std::vector<int64_t> integers(int64_t count, int64_t bound);

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }
  template <class T, size_t kCount>
  T pick_from(const T (&choices)[kCount]) {
    return choices[below(kCount)];
  }

  // Dense, or with axes permuted, padded, stepped or reversed. No two elements overlap.
  Placement placement(const Dims& shape);

 private:
  uint64_t state_;
};

}  // namespace logitkit::test
