#include "cross_entropy.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace {

struct Softmax {
  std::vector<double> surprise;  // -log(probability).
  std::vector<double> slope;     // Of the scaled and capped logit.
  double logsumexp;
};

Softmax softmax(const OracleCrossEntropy& call, const double* row) {
  std::vector<double> logits(call.classes);
  std::vector<double> slope(call.classes, call.logit_scale);
  for (int64_t c = 0; c < call.classes; ++c) {
    logits[c] = row[c] * call.logit_scale;
    if (call.softcap == 0 || std::isinf(logits[c])) continue;
    slope[c] /= std::pow(std::cosh(logits[c] / call.softcap), 2);
    logits[c] = call.softcap * std::tanh(logits[c] / call.softcap);
  }
  const auto top = std::max_element(logits.begin(), logits.end());
  const double max = *top;
  double rest = std::isfinite(max) ? 0 : NAN;
  for (auto at = logits.begin(); at != logits.end(); ++at) {
    if (at != top) rest += std::exp(*at - max);
  }
  const double log_sum = std::log1p(rest);
  for (double& logit : logits) logit = (max - logit) + log_sum;
  return {logits, slope, max + log_sum};
}

double weight_of(const OracleCrossEntropy& call, int64_t c) {
  return call.weights != nullptr ? call.weights[c] : 1;
}

void one_position(const OracleCrossEntropy& call, int64_t n) {
  const int64_t row = n * call.classes;
  const Softmax of = softmax(call, call.logits + row);
  std::vector<double> mass(call.classes);
  double loss = call.z_loss * of.logsumexp * of.logsumexp;
  for (int64_t c = 0; c < call.classes; ++c) {
    const double given = call.ids == nullptr ? call.probabilities[row + c] : call.ids[n] == c;
    mass[c] = weight_of(call, c) *
              ((1 - call.smoothing) * given + call.smoothing / static_cast<double>(call.classes));
    if (mass[c] != 0) loss += mass[c] * of.surprise[c];
  }
  call.losses[n] = loss;

  double total = 0;
  for (const double part : mass) total += part;
  const double z_pull = 2 * call.z_loss * of.logsumexp;
  for (int64_t c = 0; c < call.classes; ++c) {
    const double p = std::exp(-of.surprise[c]);
    double gained = p * total;
    double lost = mass[c];
    if (call.ids != nullptr && call.ids[n] == c && call.smoothing == 0) {
      gained = 0;  // The same difference, with what cancels taken out.
      lost = -std::expm1(-of.surprise[c]) * mass[c];
    }
    const double factor = call.upstream[n] * of.slope[c];
    call.grad[row + c] = factor * (gained - lost + p * z_pull);
    call.grad_terms[row + c] =
        std::abs(factor) * (std::abs(gained) + std::abs(lost) + p * std::abs(z_pull));
    if (call.target_grad == nullptr) continue;
    const double rate = call.upstream[n] * (1 - call.smoothing) * weight_of(call, c);
    call.target_grad[row + c] = rate != 0 ? rate * of.surprise[c] : 0 * of.logsumexp;
  }
}

}  // namespace

double oracle_cross_entropy(const OracleCrossEntropy* call) {
  double denominator = 0;
  for (int64_t n = 0; n < call->positions; ++n) {
    if (call->ids != nullptr && call->ids[n] == call->ignore_index) {
      call->losses[n] = 0;
      std::fill_n(call->grad + n * call->classes, call->classes, 0);
      std::fill_n(call->grad_terms + n * call->classes, call->classes, 0);
      continue;
    }
    one_position(*call, n);
    denominator += call->ids != nullptr ? weight_of(*call, call->ids[n]) : 1;
  }
  return denominator;
}
