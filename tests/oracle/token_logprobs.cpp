#include "token_logprobs.h"

#include <algorithm>
#include <cmath>
#include <vector>

void oracle_token_logprobs(const OracleTokenLogprobs* call) {
  const int64_t classes = call->classes;
  for (int64_t p = 0; p < call->positions; ++p) {
    double* grad = call->grad + p * classes;
    std::fill_n(grad, classes, 0.0);
    call->logprobs[p] = call->entropy[p] = 0;
    if (call->ids[p] == call->ignore_index) continue;

    std::vector<double> logs(classes);
    for (int64_t c = 0; c < classes; ++c) {
      const double scaled = call->logits[p * classes + c] * call->logit_scale;
      const bool capped = call->softcap > 0 && !std::isinf(scaled);
      const double tanh = capped ? std::tanh(scaled / call->softcap) : 0;
      logs[c] = (capped ? call->softcap * tanh : scaled) / call->temperature;
      grad[c] = (1 - tanh * tanh) * call->logit_scale / call->temperature;
    }
    const int64_t top = std::max_element(logs.begin(), logs.end()) - logs.begin();
    const double max = logs[top];
    double rest = 0;
    for (int64_t c = 0; c < classes; ++c) rest += c == top ? 0 : std::exp(logs[c] - max);
    for (double& log : logs) {
      log = log - max - std::log1p(rest);
      if (!std::isinf(log)) call->entropy[p] -= std::exp(log) * log;
    }
    call->logprobs[p] = logs[call->ids[p]];
    for (int64_t c = 0; c < classes; ++c) {
      const double probability = std::exp(logs[c]);
      const double by_logprob = c == call->ids[p] ? -std::expm1(logs[c]) : -probability;
      const double by_entropy = probability == 0 ? 0 : -probability * (logs[c] + call->entropy[p]);
      grad[c] *= call->of_logprobs[p] * by_logprob + call->of_entropy[p] * by_entropy;
    }
  }
}
