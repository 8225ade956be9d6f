// A user's C++ program. It catches an error, whose type must cross the library's boundary.
#include <logitkit/logitkit.h>

#include <array>
#include <cmath>
#include <cstdio>

namespace lk = logitkit;

int main() {
  std::array<float, 12> logits{};
  for (int i = 0; i < 12; ++i) logits[i] = std::sin(static_cast<float>(i));
  const std::array<int64_t, 3> labels{2, -1, 1};
  lk::Context cpu;
  float loss = 0;
  const auto compute = [&](const lk::CrossEntropyOptions& options) {
    lk::cross_entropy(cpu, lk::view(logits, {3, 4}), lk::view(labels, {3}), lk::view(loss),
                      options);
  };
  try {
    compute({});
  } catch (const lk::IndexError&) {
    compute({.ignore_index = -1});
  }
  std::printf("loss %.5f\n", loss);
}
