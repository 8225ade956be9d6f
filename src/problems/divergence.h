// The divergence of two rows of logits at each position, its gradient, or both.
#pragma once

#include <cstdint>

#include "problems/cross_entropy.h"

namespace logitkit {

// Indexes whatever each of the two rows has one of.
enum DivergenceSide : uint8_t { kStudent, kTeacher };

// What a kernel must know of two whole rows before it can compare either with their mixture.
struct PairNormalizers {
  double max[2];
  double log_ratio;  // log(the student's sum of exponentials / the teacher's).
};

// Forward saves this many numbers for each position, as a SavedDivergence (rules/divergence.h).
inline constexpr int64_t kDivergenceStats = 6;

struct DivergenceProblem {
  // A mask has no gradient, so the teacher's strides take that place in `tokens.positions`.
  static constexpr int kTeacherOperand = CrossEntropyProblem::kTargetGrad;

  // The student's side. Its target only says which positions count, and its reduction is kNone.
  CrossEntropyProblem tokens;
  AxisTensor<const void> teacher;
  double teacher_scale;
  double teacher_softcap;  // 0 for none.
  double beta;

  // A beta between 0 and 1 takes two runs. The first writes `normalizers`, one for each position,
  // and no loss or gradient. The second `reads_mixture`.
  Memory<PairNormalizers> normalizers;
  bool reads_mixture;
  // If not null, a dense array in the student's Real type for its entropy. The first run writes it.
  Memory<void> entropies;
  // The last run of forward may save its statistics. With them, backward is one run without a scan.
  Memory<void> stats_out;
  Memory<const void> stats_in;

  // The side whose probabilities weigh the terms of a KL.
  LK_HOST_DEVICE int weighing_side() const { return beta == 1 ? kStudent : kTeacher; }
};

}  // namespace logitkit
