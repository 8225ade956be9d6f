// One row's softmax as its definition reads, in float64.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

struct OracleSoftmax {
  std::vector<double> logits;       // After the scale, the cap and the temperature.
  std::vector<double> derivatives;  // Of each of those, with respect to the value that was given.
  std::vector<double> logs;         // The log-probabilities.

  // `softcap` is 0 for none.
  OracleSoftmax(const double* row, int64_t classes, double temperature = 1, double logit_scale = 1,
                double softcap = 0) {
    for (int64_t c = 0; c < classes; ++c) {
      const double scaled = row[c] * logit_scale;
      const bool capped = softcap > 0 && !std::isinf(scaled);
      const double tanh = capped ? std::tanh(scaled / softcap) : 0;
      logits.push_back((capped ? softcap * tanh : scaled) / temperature);
      derivatives.push_back((1 - tanh * tanh) * logit_scale / temperature);
    }
    const int64_t top = argmax();
    double others = 0;
    for (int64_t c = 0; c < classes; ++c)
      others += c == top ? 0 : std::exp(logits[c] - logits[top]);
    for (const double logit : logits) logs.push_back(logit - logits[top] - std::log1p(others));
  }

  int64_t argmax() const { return std::max_element(logits.begin(), logits.end()) - logits.begin(); }

  double entropy() const {
    double sum = 0;
    for (const double log : logs) sum -= std::isinf(log) ? 0 : std::exp(log) * log;
    return sum;
  }
};
