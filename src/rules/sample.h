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
    case kNgramSize:
      return value >= 0;
    case kDraftProbs:
      return value >= 0 && value <= 1;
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

  LK_HOST_DEVICE bool is_greedy() const { return temperature == 0; }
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
  const ListTensor& lists = problem.list(operand);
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
  return {top_k == 1 && !problem.keeps_ties ? 0 : of(kTemperature),
          of(kTopP),
          of(kMinP),
          {of(kRepetitionPenalty), of(kPresencePenalty), of(kFrequencyPenalty)},
          limits ? static_cast<int64_t>(top_k) : problem.vocabulary};
}

// The uses of random bits at one step. A draft that was drawn with the same seed and step took
// those of kDraw, so its acceptance and its replacement need others.
enum class RandomUse : uint8_t { kDraw, kReplacement, kAcceptance };

// Sequences that share a seed are told apart by their index.
LK_HOST_DEVICE uint64_t row_random(const SampleProblem& problem, int64_t row,
                                   RandomUse use = RandomUse::kDraw) {
  const auto stream =
      static_cast<uint64_t>(problem.is_per_row(kSeed) ? 0 : problem.sequence_of(row));
  return philox(load_bits(problem.seed, problem.offset(kSeed, row)),
                load_bits(problem.step, problem.offset(kStep, row)) +
                    static_cast<uint64_t>(problem.place_of(row)),
                stream | static_cast<uint64_t>(use) << 62);
}

// Whether a row lies past the end of its draft. Such a row is not read, and writes nothing.
LK_HOST_DEVICE bool is_past_draft(const SampleProblem& problem, int64_t row) {
  if (problem.places == 1) return false;
  const TokenList draft = row_list(problem, kDraftIds, row);
  LK_DEVICE_NO_UNROLL
  for (int64_t j = problem.place_of(row) - 1; j >= 0; --j) {
    if (draft.is_padding(draft.integer(j))) return true;
  }
  return false;
}

// The draft token that a row must accept or replace by its probability, or -1 if the row just
// draws.
LK_HOST_DEVICE int64_t token_on_trial(const SampleProblem& problem, int64_t row) {
  const int64_t place = problem.place_of(row);
  if (problem.list(kDraftProbs).size == 0 || place == problem.places - 1) return -1;
  return row_list(problem, kDraftIds, row).integer(place);
}

// `probability` is the target's for the token on trial.
LK_HOST_DEVICE bool accepts_draft(const SampleProblem& problem, int64_t row, int64_t token,
                                  float probability) {
  const double uniform =
      static_cast<double>(row_random(problem, row, RandomUse::kAcceptance) >> 11) * 0x1p-53;
  return uniform * static_cast<float>(row_list(problem, kDraftProbs, row).number(token)) <
         probability;
}

LK_HOST_DEVICE void report_row(const SampleProblem& problem, int64_t row, const RowFault& fault) {
  if (!fault.found() || problem.faults.block == nullptr) return;
  const SampleFaultDetail detail{
      static_cast<uint32_t>(fault.column), static_cast<uint8_t>(fault.status), fault.operand,
      fault.status == SampleStatus::kBadId ? problem.list(fault.operand).dtype : DType{},
      problem.is_per_row(fault.operand)};
  problem.faults.report(row, fault.value, bits_as<int64_t>(detail));
}

// Writes a row's token and status, and reports its fault if it has one.
LK_HOST_DEVICE void finish_row(const SampleProblem& problem, int64_t row, int64_t token,
                               const RowFault& fault) {
  if (problem.tokens != nullptr)
    problem.tokens[problem.offset(kSampleTokens, row)] = fault.found() ? -1 : token;
  if (problem.status != nullptr)
    problem.status[problem.offset(kSampleStatus, row)] = static_cast<int32_t>(fault.status);
  // finish_draft reports this fault, if the draft gets as far as the row.
  if (fault.status == SampleStatus::kAllMasked && problem.places > 1) return;
  report_row(problem, row, fault);
}

LK_HOST_DEVICE void finish_draft(const DraftProblem& problem, int64_t sequence) {
  const SampleProblem& drawn = problem.drawn;
  const int64_t first = sequence * drawn.places;
  const TokenList draft = row_list(drawn, kDraftIds, first);
  const auto token = [&](int64_t place) -> int64_t& {
    return drawn.tokens[drawn.offset(kSampleTokens, first + place)];
  };
  int64_t count = 0;
  bool is_reached = true;
  bool is_bad = false;
  for (int64_t place = 0; place < drawn.places; ++place) {
    const auto status =
        static_cast<SampleStatus>(drawn.status[drawn.offset(kSampleStatus, first + place)]);
    if (status == SampleStatus::kAllMasked && is_reached && !is_bad) {
      report_row(drawn, first + place, {status, kSampleLogits, 0, 0});
    }
    is_bad = is_bad ||
             (status != SampleStatus::kOk && (is_reached || status != SampleStatus::kAllMasked));
    count += is_reached ? 1 : 0;
    if (place == draft.size || draft.is_padding(draft.integer(place))) break;
    is_reached = is_reached && token(place) == draft.integer(place);
  }
  if (is_bad) count = 0;
  for (int64_t place = count; place < drawn.places; ++place) token(place) = -1;
  problem.counts[offset_of(problem.sequences, 0, sequence)] = count;
}

// The next three functions are called by every thread of a ThreadGroup, which is one thread on a
// CPU and a block on a GPU. The group provides:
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
  if (!problem.has_lists() && problem.places == 1) return {};
  for (int i = kBiasValues; i <= kDraftIds; ++i) {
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
  const int64_t token = token_on_trial(problem, row);
  const double probability = token < 0 ? 0 : row_list(problem, kDraftProbs, row).number(token);
  if (is_valid_setting(kDraftProbs, probability)) return {};
  return RowFault::of_setting(kDraftProbs, token, probability);
}

// A row's prompt, output and earlier draft tokens as one list, which still has their padding.
class History {
 public:
  LK_HOST_DEVICE History(const SampleProblem& problem, int64_t row)
      : problem_(problem), row_(row) {}

  LK_HOST_DEVICE int64_t prompt_size() const { return problem_.list(kPromptIds).size; }
  LK_HOST_DEVICE int64_t size() const {
    return prompt_size() + problem_.list(kOutputIds).size + problem_.place_of(row_);
  }

  LK_HOST_DEVICE int64_t operator[](int64_t j) const {
    const int64_t in_output = j - prompt_size();
    const int64_t in_draft = in_output - problem_.list(kOutputIds).size;
    if (in_output < 0) return row_list(problem_, kPromptIds, row_).integer(j);
    if (in_draft < 0) return row_list(problem_, kOutputIds, row_).integer(in_output);
    return row_list(problem_, kDraftIds, row_).integer(in_draft);
  }

  // The index of the last token before index `j`, or -1.
  LK_HOST_DEVICE int64_t before(int64_t j) const {
    while (--j >= 0 && (*this)[j] < 0) {
    }
    return j;
  }

 private:
  const SampleProblem& problem_;
  int64_t row_;
};

// Bans each token that has followed the row's last n - 1 tokens before.
template <class ThreadGroup>
LK_HOST_DEVICE void ban_repeats(const ThreadGroup& group, const SampleProblem& problem, int64_t row,
                                float* logits) {
  const double n = row_number(problem, kNgramSize, row);
  if (n == 0) return;
  const History history(problem, row);
  const int64_t size = history.size();
  int64_t from_end = group.first();
  while (from_end < size && history[size - 1 - from_end] < 0) from_end += group.step();
  const int64_t last = size - 1 - group.lowest(from_end);
  for (int64_t j = group.first(); j <= last; j += group.step()) {
    const int64_t id = history[j];
    if (id < 0 || id >= problem.vocabulary) continue;
    double matched = 1;
    // `ours` runs back from the end, and never passes `theirs`.
    for (int64_t ours = last, theirs = j; matched < n; ours = history.before(ours), ++matched) {
      theirs = history.before(theirs);
      if (theirs < 0 || history[theirs] != history[ours]) break;
    }
    if (matched == n) logits[id] = -infinity<float>();
  }
  group.sync();
}

// Applies the bias, the penalties and the ban on n-grams to a row without a fault. `marks` is
// uninitialised scratch with one number for each token, of which only those of listed tokens are
// touched. If an id has several biases, the last one counts.
template <class ThreadGroup>
LK_HOST_DEVICE void edit_logits(const ThreadGroup& group, const SampleProblem& problem, int64_t row,
                                const Penalties& penalties, float* logits, uint32_t* marks) {
  const auto for_each_id = [&](SampleOperand operand, const auto& visit) {
    const TokenList ids = row_list(problem, operand, row);
    const int64_t size = operand == kDraftIds ? problem.place_of(row) : ids.size;
    for (int64_t j = group.first(); j < size; j += group.step()) {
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
  ban_repeats(group, problem, row, logits);  // The penalties leave -inf as it is.
  if (penalties.are_neutral()) return;

  // mark = 2 * (count in the output) + (1 if in the prompt). The one thread that takes a token's
  // mark applies its penalties, so a repeated id is penalised once.
  const auto penalise = [&](int64_t id, uint32_t) {
    const uint32_t mark = group.take(marks + id);
    if (mark != 0) logits[id] = penalties.apply(logits[id], mark / 2);
  };
  const auto count = [&](int64_t id, uint32_t) { group.add(marks + id, 2); };
  const auto for_each_output = [&](const auto& visit) {
    for_each_id(kOutputIds, visit);
    if (problem.places > 1) for_each_id(kDraftIds, visit);
  };
  for_each_id(kPromptIds, clear);
  for_each_output(clear);
  for_each_id(kPromptIds, [&](int64_t id, uint32_t) { group.set_bits(marks + id, 1); });
  for_each_output(count);
  for_each_id(kPromptIds, penalise);
  for_each_output(penalise);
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
