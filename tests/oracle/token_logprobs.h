// Log-probabilities and entropy as their definitions read, in float64, on dense arrays.
#pragma once

#include <cstdint>

#include "logitkit/export.h"

struct OracleTokenLogprobs {
  int64_t positions;
  int64_t classes;
  const double* logits;
  const int64_t* ids;
  const double* of_logprobs;  // The upstream gradients, for each position.
  const double* of_entropy;
  int64_t ignore_index;
  double temperature;
  double logit_scale;
  double softcap;  // 0 for none.

  double* logprobs;
  double* entropy;
  double* grad;
};

extern "C" LOGITKIT_API void oracle_token_logprobs(const OracleTokenLogprobs* call);
