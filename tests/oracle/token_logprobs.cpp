#include "token_logprobs.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "softmax.h"

void oracle_token_logprobs(const OracleTokenLogprobs* call) {
  const int64_t classes = call->classes;
  for (int64_t p = 0; p < call->positions; ++p) {
    double* grad = call->grad + p * classes;
    std::fill_n(grad, classes, 0.0);
    call->logprobs[p] = call->entropy[p] = 0;
    if (call->ids[p] == call->ignore_index) continue;

    const OracleSoftmax row(call->logits + p * classes, classes, call->temperature,
                            call->logit_scale, call->softcap);
    const std::vector<double>& logs = row.logs;
    call->entropy[p] = row.entropy();
    call->logprobs[p] = logs[call->ids[p]];
    for (int64_t c = 0; c < classes; ++c) {
      const double probability = std::exp(logs[c]);
      const double by_logprob = c == call->ids[p] ? -std::expm1(logs[c]) : -probability;
      const double by_entropy = probability == 0 ? 0 : -probability * (logs[c] + call->entropy[p]);
      grad[c] = row.derivatives[c] *
                (call->of_logprobs[p] * by_logprob + call->of_entropy[p] * by_entropy);
    }
  }
}
