#include "ops/sample_error.h"

#include <vector>

#include "core/text.h"
#include "logitkit/error.h"
#include "ops/id_error.h"

namespace logitkit {
namespace {

const char* rule_of(SampleOperand setting) {
  switch (setting) {
    case kTemperature:
      return "finite and at least 0 (0 is greedy)";
    case kTopP:
      return "in (0, 1]";
    case kMinP:
    case kDraftProbs:
      return "in [0, 1]";
    case kRepetitionPenalty:
      return "finite and above 0 in float32";
    case kTopK:
      return "positive, or 0 or -1 for no limit";
    case kNgramSize:
      return "at least 0";
    case kBiasValues:
      return "a finite bias, or -inf to ban the token";
    default:
      return "finite in float32";
  }
}

// Restates a row's `fault` as a fault in its list of ids. The list's length is not known here, and
// the message does not need it.
[[noreturn]] void raise_bad_id(Fault fault, const SampleFaultDetail& detail,
                               const std::string& at_step) {
  FaultSite& site = fault.site;
  if (!detail.per_row) {
    site.shape = {1};
    fault.position = 0;
  }
  site.argument = operand_name(detail.operand);
  site.dtype = detail.dtype;
  site.ignore_index = -1;
  site.shape[site.shape.size() - 1] = int64_t{detail.column} + 1;
  fault.position = fault.position * site.shape[site.shape.size() - 1] + detail.column;
  raise_id_error(fault, text("the vocabulary [0, ", site.bound, ")", at_step),
                 detail.operand == kBiasIds ? "That is the id of the entry at this place."
                                            : "Only -1 pads a list.");
}

std::string row_name(const std::vector<int64_t>& row) {
  if (row.empty()) return "the row";
  return row.size() == 1 ? text("row ", row[0]) : element_name("row ", row);
}

}  // namespace

const char* operand_name(SampleOperand operand) {
  static constexpr const char* kNames[kSampleOperands] = {"temperature",
                                                          "top_p",
                                                          "min_p",
                                                          "repetition_penalty",
                                                          "presence_penalty",
                                                          "frequency_penalty",
                                                          "no_repeat_ngram_size",
                                                          "top_k",
                                                          "seed",
                                                          "step",
                                                          "logit_bias",
                                                          "logit_bias",
                                                          "prompt_ids",
                                                          "output_ids",
                                                          "draft_ids",
                                                          "draft_probs",
                                                          "allowed",
                                                          "logits",
                                                          "tokens",
                                                          "status",
                                                          "probs"};
  return kNames[operand];
}

std::string bad_setting_text(SampleOperand setting, const std::string& element, double value) {
  return text(element, " is ", value, ", but must be ", rule_of(setting));
}

void raise_bad_row(const Fault& fault) {
  const auto detail = bits_as<SampleFaultDetail>(fault.detail);
  const auto status = static_cast<SampleStatus>(detail.status);
  const std::string at_step = fault.site.names_step ? text(" (at step ", fault.step, ")") : "";
  if (status == SampleStatus::kBadId) raise_bad_id(fault, detail, at_step);

  Fault of_row = fault;
  of_row.site.shape = without_axis(fault.site.shape, fault.site.shape.size() - 1);
  const std::vector<int64_t> row = position_of(of_row);
  ErrorFacts facts{.op = fault.site.op, .argument = operand_name(detail.operand), .position = row};
  if (status == SampleStatus::kBadSetting) {
    if (!detail.per_row) facts.position.clear();
    if (detail.operand == kBiasValues || detail.operand == kDraftProbs) {
      facts.position.push_back(detail.column);
    }
    const auto value = bits_as<double>(fault.value);
    facts.value = value;
    const std::string element = element_name(facts.argument, facts.position);
    throw ValueError(facts, text(bad_setting_text(detail.operand, element, value), at_step, "."));
  }
  if (status == SampleStatus::kAllMasked) {
    facts.value = -infinity<double>();
    throw ValueError(facts,
                     text("in ", row_name(row), " of logits every token is -inf or banned", at_step,
                          ", so there is none to draw. Check allowed, logit_bias "
                          "and any mask applied to the logits."));
  }
  const bool is_nan = status == SampleStatus::kNaN;
  const char* what = is_nan ? "NaN" : "+inf";
  facts.position.push_back(detail.column);
  facts.value = is_nan ? not_a_number<double>() : infinity<double>();
  throw ValueError(facts, text(element_name("logits", facts.position), " is ", what, at_step, ": ",
                               row_name(row), " has ", fault.value, " ", what, " among ",
                               fault.site.bound, " logits, the first at column ", detail.column,
                               ". Look for an overflow or a bad weight in the model."));
}

void raise_bad_place(const Fault& fault) {
  const SampleOperand operand = bits_as<SampleFaultDetail>(fault.detail).operand;
  if (operand == kSampleLogits || operand == kDraftProbs) return raise_bad_row(fault);
  // The other operands have one value or list for all the places of a sequence.
  Fault of_sequence = fault;
  const int axis = fault.site.shape.size() - 2;
  of_sequence.position /= fault.site.shape[axis];
  of_sequence.site.shape = without_axis(fault.site.shape, axis);
  raise_bad_row(of_sequence);
}

}  // namespace logitkit
