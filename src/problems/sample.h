// Sampling a token from each row of logits, and the log-probabilities that go with it.
#pragma once

#include <cstdint>

#include "problems/operands.h"

namespace logitkit {

// The numeric settings come first, so that they also index SampleProblem::numbers.
enum SampleOperand : uint8_t {
  kTemperature,
  kTopP,
  kMinP,
  kRepetitionPenalty,
  kPresencePenalty,
  kFrequencyPenalty,
  kNgramSize,
  kTopK,
  kSeed,
  kStep,
  kBiasValues,
  kBiasIds,
  kPromptIds,
  kOutputIds,
  kDraftIds,
  kDraftProbs,
  kAllowed,
  kSampleLogits,
  kSampleTokens,
  kSampleStatus,
  kSampleProbs,
  kSampleOperands
};

// A NumberSource for seeds and steps, which need all 64 bits.
struct BitsSource {
  Memory<const void> data;  // Null when `value` holds the bits.
  DType dtype;
  uint64_t value;
};

// A tensor whose last axis holds a list for a row: ids, biases, probabilities or a mask.
struct ListTensor {
  Memory<const void> data;
  DType dtype;
  int64_t stride;
  int64_t size;
};

struct SampleProblem {
  int64_t vocabulary;
  Layout<kSampleOperands> rows;
  AxisTensor<const void> logits;
  NumberSource numbers[kTopK + 1];
  BitsSource seed;
  BitsSource step;
  ListTensor lists[kAllowed - kBiasValues + 1];
  uint32_t per_row;  // Bit i is set if operand i has a value or a list of its own for each row.
  bool has_allowed;
  bool keeps_ties;  // Whether top_k keeps every logit that equals the k-th, as transformers does.
  // In verify_draft, each sequence has this many rows in a run. Otherwise it is 1.
  int64_t places;
  bool history_has_drafts;  // Whether a penalty or an n-gram may depend on the draft.
  Memory<int64_t> tokens;   // Any of the three outputs may be null.
  Memory<int32_t> status;
  AxisTensor<float> probs;
  FaultSink faults;  // Its block is null if bad rows only set `status`.

  LK_HOST_DEVICE bool is_per_row(SampleOperand operand) const {
    return (per_row >> operand & 1) != 0;
  }
  LK_HOST_DEVICE int64_t offset(SampleOperand operand, int64_t row) const {
    return offset_of(rows, operand, row);
  }
  LK_HOST_DEVICE const ListTensor& list(SampleOperand operand) const {
    return lists[operand - kBiasValues];
  }
  // Whether edit_logits may change a row.
  LK_HOST_DEVICE bool has_lists() const {
    return list(kBiasIds).size > 0 || list(kPromptIds).size > 0 || list(kOutputIds).size > 0 ||
           history_has_drafts;
  }
  LK_HOST_DEVICE int64_t place_of(int64_t row) const { return places == 1 ? 0 : row % places; }
  LK_HOST_DEVICE int64_t sequence_of(int64_t row) const { return places == 1 ? row : row / places; }
};

// Follows a SampleProblem of verify_draft, whose rows have each written a token and a status. It
// cuts each sequence's tokens after the first that differs from the draft.
struct DraftProblem {
  SampleProblem drawn;
  Layout<1> sequences;
  Memory<int64_t> counts;
};

// How the reason for a bad row travels in a fault's `detail`.
struct SampleFaultDetail {
  uint32_t column;
  uint8_t status;  // A SampleStatus.
  SampleOperand operand;
  DType dtype;
  bool per_row;
};

// Computes the log-probabilities of the tokens and the top ids, once those have been written.
struct LogprobsProblem {
  enum Operand { kLogits, kTokens, kLogprobs, kTopIds, kTopLogprobs, kOperands };

  int64_t vocabulary;
  int64_t num_top;
  Layout<kOperands> rows;
  AxisTensor<const void> logits;
  Memory<const double> normalizers;  // Two for each row: max, and log(sum(exp(logit - max))).
  Memory<const int64_t> tokens;
  Memory<float> logprobs;  // May be null.
  AxisTensor<int64_t> top_ids;
  AxisTensor<float> top_logprobs;

  // An item is one of a row's top ids, or its token.
  LK_HOST_DEVICE int64_t items() const { return rows.count * (num_top + 1); }
};

}  // namespace logitkit
