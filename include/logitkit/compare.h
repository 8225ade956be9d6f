// Measures how far a result is from the one that it should equal.
#pragma once

#include <cstdint>
#include <optional>

#include "logitkit/context.h"
#include "logitkit/export.h"
#include "logitkit/tensor.h"

namespace logitkit {

/// Under either rule equal infinities match, and one NaN on either side fails.
enum class CompareRule : uint8_t {
  /// Every |actual - golden| is at most atol + rtol * |golden|.
  kClose = 0,
  /// CANN Bench's: MERE < t and MARE < 10 t, where t is 2^-7 if either side is bfloat16, else 2^-10
  /// if either is float16, else 2^-13. Two integer tensors must be equal. Correct values near 0
  /// fail it, so it suits losses better than logits.
  kCann = 1,
};

/// New fields are only ever added at the end.
struct CompareOptions {
  CompareRule rule = CompareRule::kClose;
  /// Finite and at least 0, and only for kClose. By default each is torch.testing.assert_close's
  /// for the coarser dtype, and 0 for two integer tensors.
  std::optional<double> atol{};
  std::optional<double> rtol{};
  /// Lets a NaN match a NaN at the same position.
  bool equal_nan = false;
};

/// A NaN that matches nothing makes `mere`, `mare` and `max_abs` NaN.
struct Comparison {
  bool passed = true;
  double mere = 0.0;           ///< The mean of |actual - golden| / (|golden| + 1e-7).
  double mare = 0.0;           ///< The largest of the same.
  double max_abs = 0.0;        ///< The largest |actual - golden|.
  Dims worst_index{};          ///< The first position of `max_abs`; empty without elements.
  int64_t count = 0;           ///< Elements on each side.
  int64_t mismatch_count = 0;  ///< Elements beyond the tolerance, or beyond kCann's 10 t.
  int64_t nan_count = 0;       ///< In `actual`.
  int64_t inf_count = 0;       ///< In `actual`.
  int64_t golden_nan_count = 0;
  int64_t golden_inf_count = 0;
};

/// Compares two tensors of one shape by value, in float64, in one pass. Each has any strides and
/// any float, integer or bool dtype; two integers are subtracted exactly. It always waits for its
/// device. Throws TypeError for another dtype, and ValueError for unequal shapes, a bad option, or
/// a stream that is capturing a graph.
LOGITKIT_API Comparison compare(Context& context, const ConstView& actual, const ConstView& golden,
                                const CompareOptions& options = {});

}  // namespace logitkit
