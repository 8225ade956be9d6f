// The sampler's steps before the draw: a row's settings, its validation, the bias and the
// penalties; and how its results are written. rules/draw.h has the draw itself.
#pragma once

#include <cfloat>
#include <cstdint>

#include "logitkit/sample.h"
#include "problems/sample.h"
#include "rules/draw.h"
#include "rules/philox.h"

namespace logitkit {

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

struct RowSettings {
  float temperature;
  float top_p;
  float min_p;
  Penalties penalties;
  int64_t top_k;  // The vocabulary's size for no limit.

  LK_HOST_DEVICE bool is_greedy() const { return temperature == 0 || top_k == 1; }
};

LK_HOST_DEVICE uint64_t load_bits(const BitsSource& source, int64_t offset) {
  if (source.data == nullptr) return source.value;
  return static_cast<uint64_t>(load_integer(source.data, source.dtype, offset));
}

// Reads one row's list from a ListTensor.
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
  // The largest uint64 has the bits of -1, but is not padding.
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

LK_HOST_DEVICE TokenList row_list(const SampleProblem& problem, SampleOperand operand,
                                  int64_t row) {
  const ListTensor& lists = problem.lists[operand - kBiasValues];
  return {lists.data, lists.dtype, lists.stride, lists.size, problem.offset(operand, row)};
}

LK_HOST_DEVICE double row_number(const SampleProblem& problem, SampleOperand setting, int64_t row) {
  return load_number(problem.numbers[setting],
                     problem.is_per_row(setting) ? problem.offset(setting, row) : 0);
}

// Only for a row in which find_bad_setting found nothing.
LK_HOST_DEVICE RowSettings row_settings(const SampleProblem& problem, int64_t row) {
  const auto of = [&](SampleOperand setting) {
    return static_cast<float>(row_number(problem, setting, row));
  };
  const double top_k = row_number(problem, kTopK, row);
  const bool limits = top_k > 0 && top_k < static_cast<double>(problem.vocabulary);
  return {of(kTemperature),
          of(kTopP),
          of(kMinP),
          {of(kRepetitionPenalty), of(kPresencePenalty), of(kFrequencyPenalty)},
          limits ? static_cast<int64_t>(top_k) : problem.vocabulary};
}

// The random bits of a row's draw. Rows that share a seed are told apart by their index.
LK_HOST_DEVICE uint64_t row_random(const SampleProblem& problem, int64_t row) {
  return philox(load_bits(problem.seed, problem.offset(kSeed, row)),
                load_bits(problem.step, problem.offset(kStep, row)),
                problem.is_per_row(kSeed) ? 0 : static_cast<uint64_t>(row));
}

// Writes a row's token and status, and reports its fault if it has one.
LK_HOST_DEVICE void finish_row(const SampleProblem& problem, int64_t row, int64_t token,
                               const RowFault& fault) {
  if (problem.tokens != nullptr)
    problem.tokens[problem.offset(kSampleTokens, row)] = fault.found() ? -1 : token;
  if (problem.status != nullptr)
    problem.status[problem.offset(kSampleStatus, row)] = static_cast<int32_t>(fault.status);
  if (!fault.found() || problem.faults.block == nullptr) return;
  const SampleFaultDetail detail{
      static_cast<uint32_t>(fault.column), static_cast<uint8_t>(fault.status), fault.operand,
      fault.status == SampleStatus::kBadId ? problem.lists[fault.operand - kBiasValues].dtype
                                           : DType{},
      problem.is_per_row(fault.operand)};
  problem.faults.report(row, fault.value, bits_as<int64_t>(detail));
}

// The next two functions are called by every thread of a ThreadGroup, which is one thread on a CPU
// and a block on a GPU. The group provides:
//   first(), step()             this thread takes the items first(), first() + step(), ...
//   sync()                      a barrier
//   lowest(n)                   the minimum of n over the group
//   add, set_bits, raise, take  atomic +=, |=, max, and exchange with 0

// The first fault among a row's settings and lists.
template <class ThreadGroup>
LK_HOST_DEVICE RowFault find_bad_setting(const ThreadGroup& group, const SampleProblem& problem,
                                         int64_t row) {
  for (int i = kTemperature; i <= kTopK; ++i) {
    const auto setting = static_cast<SampleOperand>(i);
    if (problem.numbers[i].data == nullptr) continue;  // The host has checked it.
    const double value = row_number(problem, setting, row);
    if (!is_valid_setting(setting, value)) return RowFault::of_setting(setting, 0, value);
  }
  if (!problem.has_lists()) return {};
  for (int i = kBiasValues; i <= kOutputIds; ++i) {
    const auto operand = static_cast<SampleOperand>(i);
    const bool of_values = operand == kBiasValues;
    const TokenList list = row_list(problem, operand, row);
    const TokenList ids = row_list(problem, of_values ? kBiasIds : operand, row);
    int64_t j = group.first();
    for (; j < list.size; j += group.step()) {
      const int64_t id = ids.integer(j);
      if (ids.is_padding(id)) continue;
      // A prompt may hold tokens that have no logit, such as an image's placeholder.
      if (operand == kPromptIds && id >= problem.vocabulary) continue;
      if (of_values ? !is_valid_setting(operand, list.number(j))
                    : id < 0 || id >= problem.vocabulary) {
        break;
      }
    }
    j = group.lowest(j);
    if (j >= list.size) continue;
    return of_values ? RowFault::of_setting(operand, j, list.number(j))
                     : RowFault{SampleStatus::kBadId, operand, j, ids.integer(j)};
  }
  return {};
}

// Applies the bias and the penalties to a row without a fault. `marks` is uninitialised scratch
// with one number for each token, of which only those of listed tokens are touched. If an id has
// several biases, the last one counts.
template <class ThreadGroup>
LK_HOST_DEVICE void edit_logits(const ThreadGroup& group, const SampleProblem& problem, int64_t row,
                                const Penalties& penalties, float* logits, uint32_t* marks) {
  const auto for_each_id = [&](SampleOperand operand, const auto& visit) {
    const TokenList ids = row_list(problem, operand, row);
    for (int64_t j = group.first(); j < ids.size; j += group.step()) {
      const int64_t id = ids.integer(j);
      if (id >= 0 && id < problem.vocabulary) visit(id, static_cast<uint32_t>(j));
    }
    group.sync();
  };
  const auto clear = [&](int64_t id, uint32_t) { marks[id] = 0; };

  for_each_id(kBiasIds, clear);
  for_each_id(kBiasIds, [&](int64_t id, uint32_t j) { group.raise(marks + id, j); });
  const TokenList biases = row_list(problem, kBiasValues, row);
  for_each_id(kBiasIds, [&](int64_t id, uint32_t j) {
    if (marks[id] == j) logits[id] = biased(logits[id], static_cast<float>(biases.number(j)));
  });
  if (penalties.are_neutral()) return;

  // mark = 2 * (count in the output) + (1 if in the prompt). The one thread that takes a token's
  // mark applies its penalties, so a repeated id is penalised once.
  const auto penalise = [&](int64_t id, uint32_t) {
    const uint32_t mark = group.take(marks + id);
    if (mark != 0) logits[id] = penalties.apply(logits[id], mark / 2);
  };
  for_each_id(kPromptIds, clear);
  for_each_id(kOutputIds, clear);
  for_each_id(kPromptIds, [&](int64_t id, uint32_t) { group.set_bits(marks + id, 1); });
  for_each_id(kOutputIds, [&](int64_t id, uint32_t) { group.add(marks + id, 2); });
  for_each_id(kPromptIds, penalise);
  for_each_id(kOutputIds, penalise);
}

// Writes one of LogprobsProblem::items(). A bad row, whose token is -1, gets -1 and NaN.
LK_HOST_DEVICE void write_logprob(const LogprobsProblem& problem, int64_t item) {
  using Problem = LogprobsProblem;
  const int64_t row = item / (problem.num_top + 1);
  const int64_t place = item % (problem.num_top + 1);
  const Offsets<Problem::kOperands> at = problem.rows.offsets(row);
  const int64_t token = problem.tokens[at[Problem::kTokens]];
  const auto logprob_of = [&](int64_t id) {
    if (id < 0) return not_a_number<float>();
    const AxisTensor<const void>& logits = problem.logits;
    const auto logit =
        load_float<double>(logits.data, logits.dtype, at[Problem::kLogits] + id * logits.stride);
    return static_cast<float>((logit - problem.normalizers[2 * row]) -
                              problem.normalizers[2 * row + 1]);
  };
  if (place < problem.num_top) {
    int64_t& id = problem.top_ids.data[at[Problem::kTopIds] + place * problem.top_ids.stride];
    if (token < 0) id = -1;
    problem.top_logprobs.data[at[Problem::kTopLogprobs] + place * problem.top_logprobs.stride] =
        logprob_of(id);
  } else if (problem.logprobs != nullptr) {
    problem.logprobs[at[Problem::kLogprobs]] = logprob_of(token);
  }
}

}  // namespace logitkit
