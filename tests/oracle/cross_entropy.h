// Cross-entropy as its definition reads, in float64, on dense (positions, classes) arrays.
#pragma once

#include <cstdint>

#include "logitkit/export.h"

struct OracleCrossEntropy {
  int64_t positions;
  int64_t classes;
  const double* logits;
  const int64_t* ids;           // Null for a soft target.
  const double* probabilities;  // Null for class targets.
  const double* weights;        // May be null.
  const double* upstream;       // For each position's loss.
  int64_t ignore_index;
  double smoothing;
  double logit_scale;
  double softcap;  // 0 for none.
  double z_loss;

  double* losses;
  double* grad;
  double* grad_terms;   // The size of the terms whose difference each gradient is.
  double* target_grad;  // May be null.
};

// Returns the mean's denominator.
extern "C" LOGITKIT_API double oracle_cross_entropy(const OracleCrossEntropy* call);
