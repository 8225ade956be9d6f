// Checks a sampler's arguments one by one, and gathers them into a SampleProblem.
#pragma once

#include <array>
#include <limits>
#include <type_traits>

#include "core/text.h"
#include "ops/axis.h"
#include "ops/sample.h"
#include "ops/sample_error.h"

namespace logitkit {

// The kernels keep twice a token's count in 32 bits, which limits the length of a list.
inline constexpr int64_t kLongestList = std::numeric_limits<int32_t>::max();

// A device without float64 samples through the CPU, so it too can read settings of that dtype.
inline constexpr uint32_t kAlsoTaken = dtype_bit(DType::kFloat64);

inline Dims without_last(const Dims& dims) { return without_axis(dims, dims.size() - 1); }

class SamplePlanner {
 public:
  SamplePlanner(const Call& call, const ConstView& logits)
      : call_(call), rows_(check_sampled_logits(call, logits)), sequences_(rows_) {
    problem_.places = 1;
    problem_.vocabulary = logits.shape[rows_.size()];
    problem_.logits = along_axis(logits, rows_.size());
    strides_[kSampleLogits] = without_last(logits.strides);
    remember("logits", logits);
  }

  // Makes the last axis of the rows the places of a draft. Call it first.
  void add_draft(const ConstView& ids, const std::optional<ConstView>& probs) {
    call_.check_view("draft_ids", ids);
    Dims places = ids.shape;
    if (!places.empty()) ++places[places.size() - 1];
    if (rows_.empty() || places != rows_) {
      call_.fail("draft_ids", text(ids.shape),
                 text("draft_ids has shape ", ids.shape, ", but logits has rows of shape ", rows_,
                      ". A draft of shape (..., K) needs logits of shape (..., K + 1, V)."));
    }
    sequences_ = without_last(rows_);
    problem_.places = rows_[sequences_.size()];
    add_ids(kDraftIds, ids);
    if (!probs) return;
    call_.check_view("draft_probs", *probs, kAlsoTaken);
    call_.check_float("draft_probs", *probs);
    Dims shape = ids.shape;
    shape.push_back(problem_.vocabulary);
    call_.check_shape("draft_probs", *probs, shape);
    remember("draft_probs", *probs);
    if (problem_.places == 1) return;
    set_per_row(kDraftProbs, without_last(probs->strides));
    set_list(kDraftProbs, *probs);
  }

  void add_filters(const SampleOptions& options) {
    if (options.on_invalid > OnInvalid::kFlag) {
      const auto number = static_cast<int64_t>(options.on_invalid);
      call_.fail("on_invalid", number, text("on_invalid is ", number, ", which is no OnInvalid."));
    }
    add_number(kTemperature, options.temperature);
    add_number(kTopK, options.top_k);
    add_number(kTopP, options.top_p);
    add_number(kMinP, options.min_p);
    add_number(kRepetitionPenalty, options.repetition_penalty);
    add_number(kPresencePenalty, options.presence_penalty);
    add_number(kFrequencyPenalty, options.frequency_penalty);
    add_number(kNgramSize, options.no_repeat_ngram_size);
    const auto may_differ = [](const auto& setting, double neutral) {
      return setting.tensor || static_cast<double>(setting.value) != neutral;
    };
    problem_.history_has_drafts =
        problem_.places > 1 &&
        (may_differ(options.repetition_penalty, 1) || may_differ(options.presence_penalty, 0) ||
         may_differ(options.frequency_penalty, 0) || may_differ(options.no_repeat_ngram_size, 0));
    if (options.prompt_ids) add_ids(kPromptIds, *options.prompt_ids);
    if (options.output_ids) add_ids(kOutputIds, *options.output_ids);
    if (options.allowed) add_allowed(*options.allowed);
    if (options.bias_ids.has_value() != options.bias_values.has_value()) {
      call_.fail("logit_bias", {}, "logit_bias needs both bias_ids and bias_values.");
    }
    if (!options.bias_ids) return;
    add_ids(kBiasIds, *options.bias_ids);
    add_list(kBiasValues, *options.bias_values);
    call_.check_float("bias_values", *options.bias_values);
    call_.check_shape("bias_values", *options.bias_values, options.bias_ids->shape);
  }

  void add_randomness(const SampleOptions& options, bool counts_steps) {
    if (options.seed && !options.step) {
      call_.fail("step", {},
                 "a seed needs a step, or every call would use the same random number. Pass "
                 "step=0, 1, 2, ..., or use a Sampler, which counts for you.");
    }
    const bool is_greedy = !options.temperature.tensor && options.temperature.value == 0;
    if (call_.is_capturing() && !is_greedy && (counts_steps || !options.seed)) {
      call_.fail(counts_steps ? "step" : "seed", {},
                 "every replay of this CUDA graph would use the same random number. Call sample "
                 "with a seed, and a step tensor that the graph counts up.");
    }
    if (options.step) problem_.step = bits_source(kStep, *options.step);
    if (options.seed) {
      problem_.seed = bits_source(kSeed, *options.seed);
    } else if (!is_greedy) {
      problem_.seed.value = fresh_seed(call_);
    }
  }

  // These two replace placeholders with new memory.
  void add_outputs(SampleOutputs& outputs) {
    problem_.tokens = add_output<int64_t>("tokens", outputs.tokens, rows_);
    strides_[kSampleTokens] = outputs.tokens.strides;
    if (outputs.status) {
      problem_.status = add_output<int32_t>("status", *outputs.status, rows_);
      strides_[kSampleStatus] = outputs.status->strides;
    }
    if (outputs.logprobs) add_output<float>("logprobs", *outputs.logprobs, rows_);
    if (outputs.top_ids.has_value() != outputs.top_logprobs.has_value()) {
      call_.fail("top_ids", {}, "top_ids and top_logprobs go together. Give both or neither.");
    }
    if (!outputs.top_ids) return;
    const Dims& given = outputs.top_ids->shape;
    const int64_t count = given.empty() ? 1 : given[given.size() - 1];
    if (count < 0) {
      call_.fail("top_logprobs", count,
                 text("top_logprobs is ", count, ", but must be at least 0."));
    }
    if (count > problem_.vocabulary) {
      call_.fail("top_logprobs", count,
                 text("top_logprobs asks for ", count, " tokens, but the vocabulary has ",
                      problem_.vocabulary, "."));
    }
    Dims shape = rows_;
    shape.push_back(count);
    add_output<int64_t>("top_ids", *outputs.top_ids, shape);
    add_output<float>("top_logprobs", *outputs.top_logprobs, shape);
  }

  void add_probs(View& probs, const Dims& shape) {
    problem_.probs = {add_output<float>("probs", probs, shape), DType::kFloat32,
                      probs.strides[rows_.size()]};
    strides_[kSampleProbs] = without_last(probs.strides);
  }

  // Returns the layout of `counts`. The rows' statuses go to workspace.
  Layout<1> add_draft_outputs(View& tokens, View& counts) {
    problem_.tokens = add_output<int64_t>("tokens", tokens, rows_);
    strides_[kSampleTokens] = tokens.strides;
    add_output<int64_t>("counts", counts, sequences_);
    problem_.status = call_.runtime().workspace.reserve<int32_t>(element_count(rows_));
    strides_[kSampleStatus] = contiguous_strides(rows_);
    return fold_layout<1>(sequences_, {counts.strides});
  }

  SampleProblem& problem() {
    problem_.rows = fold_layout<kSampleOperands>(rows_, strides_);
    return problem_;
  }

 private:
  // A tensor that later outputs must not overlap. It is an input or an output.
  struct Seen {
    const char* name;
    const ConstView* input;
    const View* output;
  };

  void remember(const char* name, const ConstView& view) {
    seen_[num_seen_++] = {name, &view, nullptr};
  }

  // Add the outputs after all inputs, so that each is checked for overlap with every one.
  template <class T>
  Memory<T> add_output(const char* name, View& view, const Dims& shape) {
    view = call_.output(name, view, dtype_of<T>(), shape);
    for (const Seen& other : std::span(seen_, num_seen_)) {
      call_.check_apart(
          name, view,
          {{other.name, other.input != nullptr ? *other.input : ConstView(*other.output)}});
    }
    seen_[num_seen_++] = {name, nullptr, &view};
    return memory_of(view).as<T>();
  }

  // Returns whether kernels must read the tensor. As in PyTorch, a CPU tensor of shape () is
  // allowed in a call on a GPU, and the host then reads it as a number.
  bool add_setting(SampleOperand setting, const ConstView& tensor, bool takes_floats) {
    const char* name = operand_name(setting);
    call_.check_view_anywhere(name, tensor);
    if (!is_integer(tensor.dtype) && !(takes_floats && is_float(tensor.dtype))) {
      call_.fail<TypeError>(name, text(tensor.dtype),
                            text(name, " is ", tensor.dtype, ", but must have ",
                                 takes_floats ? "a float or " : "an ", "integer type."));
    }
    remember(name, tensor);
    if (tensor.rank() == 0 && tensor.device == Device{} && call_.runtime().device != tensor.device)
      return false;
    call_.check_view(name, tensor, kAlsoTaken);
    if (tensor.rank() > 0 && tensor.shape == sequences_) {
      set_per_row(setting, tensor.strides);
    } else if (element_count(tensor.shape) != 1) {
      call_.fail(name, text(tensor.shape),
                 text(name, " has shape ", tensor.shape,
                      ", but must be one value, or one for each row: ", sequences_, "."));
    }
    return true;
  }

  void set_per_row(SampleOperand operand, const Dims& strides) {
    strides_[operand] = strides;
    if (strides.size() < rows_.size()) strides_[operand].push_back(0);  // The same at each place.
    problem_.per_row |= 1U << operand;
  }

  template <class T>
  void add_number(SampleOperand setting, const PerRow<T>& given) {
    NumberSource& source = problem_.numbers[setting];
    source = {.value = static_cast<double>(given.value)};
    if (given.tensor) {
      source = {memory_of(*given.tensor), given.tensor->dtype, 0};
      if (add_setting(setting, *given.tensor, std::is_floating_point_v<T>)) return;
      source = {.value = load_number(source)};
    }
    if (is_valid_setting(setting, source.value)) return;
    const char* name = operand_name(setting);
    call_.fail(name, given.tensor ? ErrorValue(source.value) : ErrorValue(given.value),
               bad_setting_text(setting, name, source.value) + ".");
  }

  BitsSource bits_source(SampleOperand setting, const PerRow<uint64_t>& given) {
    if (!given.tensor) return {.value = given.value};
    const BitsSource source{memory_of(*given.tensor), given.tensor->dtype, 0};
    return add_setting(setting, *given.tensor, false) ? source
                                                      : BitsSource{.value = load_bits(source, 0)};
  }

  // Returns the length of a list.
  int64_t add_list(SampleOperand operand, const ConstView& view) {
    const char* name = operand_name(operand);
    call_.check_view(name, view, kAlsoTaken);
    const int last = view.rank() - 1;
    const Dims lists = without_last(view.shape);
    if (last > 0 && (lists == sequences_ || (operand == kAllowed && lists == rows_))) {
      set_per_row(operand, without_last(view.strides));
    } else if (last < 0 || element_count(lists) != 1) {
      call_.fail(name, text(view.shape),
                 text(name, " has shape ", view.shape,
                      ", but must be one list, or one for each row: the shape ", sequences_,
                      " and one more axis."));
    }
    if (view.shape[last] > kLongestList) {
      call_.fail(name, text(view.shape),
                 text(name, " has shape ", view.shape, ", but a list holds at most ", kLongestList,
                      " entries."));
    }
    remember(name, view);
    set_list(operand, view);
    return view.shape[last];
  }

  void set_list(SampleOperand operand, const ConstView& view) {
    const int last = view.rank() - 1;
    problem_.lists[operand - kBiasValues] = {memory_of(view), view.dtype, view.strides[last],
                                             view.shape[last]};
  }

  void add_ids(SampleOperand operand, const ConstView& ids) {
    add_list(operand, ids);
    call_.check_integer(operand_name(operand), ids);
  }

  void add_allowed(const ConstView& allowed) {
    const int64_t size = add_list(kAllowed, allowed);
    const DType dtype = allowed.dtype;
    if (dtype != DType::kBool && dtype != DType::kInt32 && dtype != DType::kUInt32) {
      call_.fail<TypeError>("allowed", text(dtype),
                            text("allowed is ", dtype,
                                 ", but must be bool, with an element for each token, or an int32 "
                                 "bitmask. It is not a list of ids."));
    }
    if (dtype == DType::kBool && size > problem_.vocabulary) {
      call_.fail("allowed", text(allowed.shape),
                 text("allowed has shape ", allowed.shape, ", but the vocabulary has only ",
                      problem_.vocabulary, " tokens."));
    }
    problem_.has_allowed = true;
  }

  static constexpr int kMostOutputs = 5;

  const Call& call_;
  Dims rows_;
  Dims sequences_;  // The shape of a setting for each row. It lacks the axis of a draft's places.
  SampleProblem problem_{};
  std::array<Dims, kSampleOperands> strides_{};
  Seen seen_[kSampleLogits + 1 + kMostOutputs]{};
  size_t num_seen_ = 0;
};

}  // namespace logitkit
