// The internal form of the divergence, for the bindings. A call without a loss is a backward call.
#pragma once

#include <optional>

#include "logitkit/divergence.h"
#include "ops/linear_head.h"

namespace logitkit {

inline constexpr HeadNames kStudentNames{"student_hidden", "student_weight", "student_bias"};
inline constexpr HeadNames kTeacherNames{"teacher_hidden", "teacher_weight", "teacher_bias"};

struct DivergenceRequest {
  ConstView student;
  ConstView teacher;
  std::optional<View> loss{};
  std::optional<View> grad{};
  NumberOrView upstream = 1.0;
  // Dense, with shape (positions, kDivergenceStats). Forward saves them for backward.
  std::optional<View> stats_out{};
  std::optional<ConstView> stats_in{};
};

void divergence_call(Context& context, const char* op, DivergenceRequest request,
                     const DivergenceOptions& options);

struct LinearDivergenceRequest {
  ModelHead student;
  ModelHead teacher;
  LinearOptions linear{};
  std::optional<View> loss{};
  std::optional<View> entropy{};
  LinearGrads grads{};
  NumberOrView upstream = 1.0;
  Matmul* teacher_matmul = nullptr;  // If null, the teacher takes that of `linear` too.
};

void linear_divergence_call(Context& context, const char* op, LinearDivergenceRequest request,
                            const DivergenceOptions& options);

}  // namespace logitkit
