// A small head whose logits are exact in every float type, so that a fused operator can be held to
// the unfused one.
#pragma once

#include <cstdint>
#include <vector>

#include "support/random.h"

namespace logitkit::test {

struct ExactHead {
  using Values = std::vector<double>;

  int64_t tokens;
  int64_t classes;
  int64_t width;
  Values hidden;
  Values weight;
  Values bias;

  // Every number is a multiple of 1/2 in [-1, 1]. `width` must be below 30.
  ExactHead(Random& random, int64_t num_tokens, int64_t num_classes, int64_t hidden_size)
      : tokens(num_tokens), classes(num_classes), width(hidden_size) {
    const auto halves = [&](int64_t count) {
      Values values;
      for (const int64_t i : random.integers(count, 5)) values.push_back(0.5 * double(i - 2));
      return values;
    };
    hidden = halves(tokens * width);
    weight = halves(classes * width);
    bias = halves(classes);
  }

  Values logits() const {
    Values all(tokens * classes);
    for (int64_t i = 0; i < tokens * classes; ++i) {
      all[i] = bias[i % classes];
      for (int64_t h = 0; h < width; ++h) {
        all[i] += hidden[i / classes * width + h] * weight[i % classes * width + h];
      }
    }
    return all;
  }

  // The gradients of the three tensors, from that of the logits, in a head of the same shape.
  ExactHead gradients(const Values& of_logits) const {
    ExactHead grads = *this;
    for (Values* values : {&grads.hidden, &grads.weight, &grads.bias}) {
      values->assign(values->size(), 0);
    }
    for (int64_t i = 0; i < tokens * classes; ++i) {
      grads.bias[i % classes] += of_logits[i];
      for (int64_t h = 0; h < width; ++h) {
        grads.hidden[i / classes * width + h] += of_logits[i] * weight[i % classes * width + h];
        grads.weight[i % classes * width + h] += of_logits[i] * hidden[i / classes * width + h];
      }
    }
    return grads;
  }
};

}  // namespace logitkit::test
