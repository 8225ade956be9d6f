// A sampling call as its kernels receive it: a row's settings, what makes a row unfit, the sparse
// edits of its logits, and its results.
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/fault.h"
#include "logitkit/sample.h"
#include "math/axis.h"
#include "math/draw.h"
#include "math/philox.h"

namespace logitkit {

// The numbers come first, so that they also index SampleProblem::numbers.
enum SampleOperand : uint8_t {
  kTemperature,
  kTopP,
  kMinP,
  kRepetitionPenalty,
  kPresencePenalty,
  kFrequencyPenalty,
  kTopK,
  kSeed,
  kStep,
  kBiasValues,
  kBiasIds,
  kPromptIds,
  kOutputIds,
  kAllowed,
  kSampleLogits,
  kSampleTokens,
  kSampleStatus,
  kSampleProbs,
  kSampleOperands
};

LK_HOST_DEVICE bool is_valid_setting(SampleOperand setting, double value) {
  switch (setting) {
    case kTemperature:
      return value >= 0 && value <= DBL_MAX;
    case kTopP:
      return value > 0 && value <= 1;
    case kMinP:
      return value >= 0 && value <= 1;
    case kRepetitionPenalty:
      return value >= FLT_MIN && value <= FLT_MAX;
    case kTopK:
      return value >= -1;
    case kBiasValues:
      return value <= FLT_MAX;
    default:
      return value >= -FLT_MAX && value <= FLT_MAX;
  }
}

// Why a row cannot be sampled. All zero if it can.
struct RowFault {
  SampleStatus status;
  SampleOperand operand;
  int64_t column;
  int64_t value;  // A count of logits, an id, or a double's bits.

  LK_HOST_DEVICE bool found() const { return status != SampleStatus::kOk; }

  static LK_HOST_DEVICE RowFault of_setting(SampleOperand setting, int64_t column, double value) {
    return {SampleStatus::kBadSetting, setting, column, bits_as<int64_t>(value)};
  }
};

// How a RowFault travels in Fault::detail.
struct SampleFaultDetail {
  uint32_t column;
  uint8_t status;
  SampleOperand operand;
  DType dtype;
  bool per_row;
};

struct RowSettings {
  float temperature;
  float top_p;
  float min_p;
  Penalties penalties;
  int64_t top_k;  // The vocabulary's size for no limit.

  LK_HOST_DEVICE bool is_greedy() const { return temperature == 0 || top_k == 1; }
};

struct BitsSource {
  const void* data;  // Null when `value` holds it.
  DType dtype;
  uint64_t value;

  LK_HOST_DEVICE uint64_t load(int64_t offset) const {
    return data == nullptr ? value : static_cast<uint64_t>(load_integer(data, dtype, offset));
  }
};

// One row's part of a tensor of lists.
struct TokenList {
  const void* data;
  DType dtype;
  int64_t stride;
  int64_t size;
  int64_t offset;

  LK_HOST_DEVICE int64_t integer(int64_t j) const {
    return load_integer(data, dtype, offset + j * stride);
  }
  LK_HOST_DEVICE double number(int64_t j) const {
    return load_float<double>(data, dtype, offset + j * stride);
  }
  // The largest uint64 is no padding, though it has the bits of -1.
  LK_HOST_DEVICE bool is_padding(int64_t id) const { return id == -1 && dtype != DType::kUInt64; }

  // For `allowed`.
  LK_HOST_DEVICE bool allows(int64_t token) const {
    if (dtype == DType::kBool) {
      return token < size && static_cast<const uint8_t*>(data)[offset + token * stride] != 0;
    }
    return (word(token / 32) >> (token % 32) & 1) != 0;
  }
  LK_HOST_DEVICE uint32_t word(int64_t j) const {
    return j < size ? static_cast<const uint32_t*>(data)[offset + j * stride] : 0;
  }
};

struct SampleProblem {
  int64_t vocabulary;
  Layout<kSampleOperands> rows;
  AxisTensor<const void> logits;
  NumberSource numbers[kTopK + 1];
  BitsSource seed;
  BitsSource step;
  TokenList lists[kAllowed - kBiasValues + 1];
  uint32_t per_row;  // A bit for each operand that has a value or a list for each row.
  bool has_allowed;
  int64_t* tokens;  // Each output may be absent.
  int32_t* status;
  AxisTensor<float> probs;
  FaultSink faults;  // Its block is null if bad rows are only flagged.

  LK_HOST_DEVICE bool is_per_row(SampleOperand operand) const {
    return (per_row >> operand & 1) != 0;
  }
  LK_HOST_DEVICE int64_t offset(SampleOperand operand, int64_t row) const {
    return offset_of(rows, operand, row);
  }
  LK_HOST_DEVICE TokenList list(SampleOperand operand, int64_t row) const {
    TokenList own = lists[operand - kBiasValues];
    own.offset = offset(operand, row);
    return own;
  }
  LK_HOST_DEVICE double number(SampleOperand setting, int64_t row) const {
    return numbers[setting].load(is_per_row(setting) ? offset(setting, row) : 0);
  }

  LK_HOST_DEVICE bool has_lists() const {
    return lists[kBiasIds - kBiasValues].size + lists[kPromptIds - kBiasValues].size +
               lists[kOutputIds - kBiasValues].size >
           0;
  }

  // Only for a row without a fault.
  LK_HOST_DEVICE RowSettings settings(int64_t row) const {
    const auto of = [&](SampleOperand setting) { return static_cast<float>(number(setting, row)); };
    const double top_k = number(kTopK, row);
    const bool limits = top_k > 0 && top_k < static_cast<double>(vocabulary);
    return {of(kTemperature),
            of(kTopP),
            of(kMinP),
            {of(kRepetitionPenalty), of(kPresencePenalty), of(kFrequencyPenalty)},
            limits ? static_cast<int64_t>(top_k) : vocabulary};
  }

  LK_HOST_DEVICE uint64_t random(int64_t row) const {
    return philox(seed.load(offset(kSeed, row)), step.load(offset(kStep, row)),
                  is_per_row(kSeed) ? 0 : static_cast<uint64_t>(row));
  }

  LK_HOST_DEVICE void finish(int64_t row, int64_t token, const RowFault& fault) const {
    if (tokens != nullptr) tokens[offset(kSampleTokens, row)] = fault.found() ? -1 : token;
    if (status != nullptr) status[offset(kSampleStatus, row)] = static_cast<int32_t>(fault.status);
    if (!fault.found() || faults.block == nullptr) return;
    const SampleFaultDetail detail{
        static_cast<uint32_t>(fault.column), static_cast<uint8_t>(fault.status), fault.operand,
        fault.status == SampleStatus::kBadId ? lists[fault.operand - kBiasValues].dtype : DType{},
        is_per_row(fault.operand)};
    faults.report(row, fault.value, bits_as<int64_t>(detail));
  }
};

// What follows runs on a crew: one thread of a CPU, or a block of a GPU, all of whose threads call.
//   first(), step()            the items of a loop that this thread takes
//   sync()                     waits for the crew
//   lowest(n)                  the crew's minimum
//   add, set_bits, raise, take atomic +=, |=, max, and exchange with 0

// The first fault among a row's settings and lists.
template <class Crew>
LK_HOST_DEVICE RowFault find_bad_setting(const Crew& crew, const SampleProblem& problem,
                                         int64_t row) {
  for (int i = kTemperature; i <= kTopK; ++i) {
    const auto setting = static_cast<SampleOperand>(i);
    if (problem.numbers[i].data == nullptr) continue;  // The host has checked it.
    const double value = problem.number(setting, row);
    if (!is_valid_setting(setting, value)) return RowFault::of_setting(setting, 0, value);
  }
  if (!problem.has_lists()) return {};
  for (int i = kBiasValues; i <= kOutputIds; ++i) {
    const auto operand = static_cast<SampleOperand>(i);
    const bool of_values = operand == kBiasValues;
    const TokenList list = problem.list(operand, row);
    const TokenList ids = problem.list(of_values ? kBiasIds : operand, row);
    int64_t j = crew.first();
    for (; j < list.size; j += crew.step()) {
      const int64_t id = ids.integer(j);
      if (ids.is_padding(id)) continue;
      // A prompt may hold tokens that have no logit, such as an image's placeholder.
      if (operand == kPromptIds && id >= problem.vocabulary) continue;
      if (of_values ? !is_valid_setting(operand, list.number(j))
                    : id < 0 || id >= problem.vocabulary) {
        break;
      }
    }
    j = crew.lowest(j);
    if (j >= list.size) continue;
    return of_values ? RowFault::of_setting(operand, j, list.number(j))
                     : RowFault{SampleStatus::kBadId, operand, j, ids.integer(j)};
  }
  return {};
}

// Applies the bias and the penalties of a row without a fault. `marks` has room for a number a
// token, and only those of listed tokens are touched.
template <class Crew>
LK_HOST_DEVICE void edit_logits(const Crew& crew, const SampleProblem& problem, int64_t row,
                                const Penalties& penalties, float* logits, uint32_t* marks) {
  const auto for_each_id = [&](SampleOperand operand, const auto& visit) {
    const TokenList ids = problem.list(operand, row);
    for (int64_t j = crew.first(); j < ids.size; j += crew.step()) {
      const int64_t id = ids.integer(j);
      if (id >= 0 && id < problem.vocabulary) visit(id, static_cast<uint32_t>(j));
    }
    crew.sync();
  };
  const auto clear = [&](int64_t id, uint32_t) { marks[id] = 0; };

  for_each_id(kBiasIds, clear);
  for_each_id(kBiasIds, [&](int64_t id, uint32_t j) { crew.raise(marks + id, j); });
  const TokenList biases = problem.list(kBiasValues, row);
  for_each_id(kBiasIds, [&](int64_t id, uint32_t j) {
    if (marks[id] == j) logits[id] = biased(logits[id], static_cast<float>(biases.number(j)));
  });
  if (penalties.are_neutral()) return;

  // A mark is twice the count in the output, plus 1 for the prompt. Whoever takes it applies it.
  const auto penalise = [&](int64_t id, uint32_t) {
    const uint32_t mark = crew.take(marks + id);
    if (mark != 0) logits[id] = penalties.apply(logits[id], mark / 2);
  };
  for_each_id(kPromptIds, clear);
  for_each_id(kOutputIds, clear);
  for_each_id(kPromptIds, [&](int64_t id, uint32_t) { crew.set_bits(marks + id, 1); });
  for_each_id(kOutputIds, [&](int64_t id, uint32_t) { crew.add(marks + id, 2); });
  for_each_id(kPromptIds, penalise);
  for_each_id(kOutputIds, penalise);
}

// Reads log-probabilities off the logits, once the tokens and the top ids are written.
struct LogprobsProblem {
  enum Operand { kLogits, kTokens, kLogprobs, kTopIds, kTopLogprobs, kOperands };

  int64_t num_top;
  Layout<kOperands> rows;
  AxisTensor<const void> logits;
  const double* normalizers;  // Two a row: the largest logit, and the log of the sum below it.
  const int64_t* tokens;
  float* logprobs;  // May be null.
  AxisTensor<int64_t> top_ids;
  AxisTensor<float> top_logprobs;

  LK_HOST_DEVICE int64_t items() const { return rows.count * (num_top + 1); }

  LK_HOST_DEVICE void write(int64_t item) const {
    const int64_t row = item / (num_top + 1);
    const int64_t place = item % (num_top + 1);
    const Offsets<kOperands> at = rows.offsets(row);
    const int64_t token = tokens[at[kTokens]];
    const auto logprob_of = [&](int64_t id) {
      if (id < 0) return not_a_number<float>();
      const auto logit =
          load_float<double>(logits.data, logits.dtype, at[kLogits] + id * logits.stride);
      return static_cast<float>((logit - normalizers[2 * row]) - normalizers[2 * row + 1]);
    };
    if (place < num_top) {
      int64_t& id = top_ids.data[at[kTopIds] + place * top_ids.stride];
      if (token < 0) id = -1;
      top_logprobs.data[at[kTopLogprobs] + place * top_logprobs.stride] = logprob_of(id);
    } else if (logprobs != nullptr) {
      logprobs[at[kLogprobs]] = logprob_of(token);
    }
  }
};

}  // namespace logitkit
