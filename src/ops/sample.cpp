#include "ops/sample.h"

#include <sys/random.h>

#include <algorithm>
#include <array>
#include <limits>
#include <type_traits>

#include "core/text.h"
#include "ops/axis.h"
#include "ops/sample_error.h"
#include "ops/softmax.h"
#include "ops/topk.h"

namespace logitkit {
namespace {

// The kernels keep twice a token's count in 32 bits, which limits the length of a list.
constexpr int64_t kLongestList = std::numeric_limits<int32_t>::max();

// A device without float64 samples through the CPU, so it too can read settings of that dtype.
constexpr uint32_t kAlsoTaken = dtype_bit(DType::kFloat64);

Dims without_last(const Dims& dims) { return without_axis(dims, dims.size() - 1); }

// Checks the arguments one by one, and gathers them into a SampleProblem.
class Planner {
 public:
  Planner(const Call& call, const ConstView& logits)
      : call_(call), rows_(check_sampled_logits(call, logits)) {
    problem_.vocabulary = logits.shape[rows_.size()];
    problem_.logits = along_axis(logits, rows_.size());
    strides_[kSampleLogits] = without_last(logits.strides);
    remember("logits", logits);
  }

  void add_filters(const SampleOptions& options) {
    add_number(kTemperature, options.temperature);
    add_number(kTopK, options.top_k);
    add_number(kTopP, options.top_p);
    add_number(kMinP, options.min_p);
    add_number(kRepetitionPenalty, options.repetition_penalty);
    add_number(kPresencePenalty, options.presence_penalty);
    add_number(kFrequencyPenalty, options.frequency_penalty);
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
    if (tensor.rank() > 0 && tensor.shape == rows_) {
      set_per_row(setting, tensor.strides);
    } else if (element_count(tensor.shape) != 1) {
      call_.fail(name, text(tensor.shape),
                 text(name, " has shape ", tensor.shape,
                      ", but must be one value, or one for each row: ", rows_, "."));
    }
    return true;
  }

  void set_per_row(SampleOperand operand, const Dims& strides) {
    strides_[operand] = strides;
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
    if (last > 0 && lists == rows_) {
      set_per_row(operand, without_last(view.strides));
    } else if (last < 0 || element_count(lists) != 1) {
      call_.fail(name, text(view.shape),
                 text(name, " has shape ", view.shape,
                      ", but must be one list, or one for each row: the shape ", rows_,
                      " and one more axis."));
    }
    if (view.shape[last] > kLongestList) {
      call_.fail(name, text(view.shape),
                 text(name, " has shape ", view.shape, ", but a list holds at most ", kLongestList,
                      " entries."));
    }
    remember(name, view);
    problem_.lists[operand - kBiasValues] = {memory_of(view), view.dtype, view.strides[last],
                                             view.shape[last]};
    return view.shape[last];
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
  SampleProblem problem_{};
  std::array<Dims, kSampleOperands> strides_{};
  Seen seen_[kSampleLogits + 1 + kMostOutputs]{};
  size_t num_seen_ = 0;
};

void write_logprobs(const Call& call, const ConstView& logits, const SampleOutputs& outputs) {
  const int axis = logits.rank() - 1;
  LogprobsProblem problem{.vocabulary = logits.shape[axis],
                          .logits = along_axis(logits, axis),
                          .normalizers = row_normalizers(call, logits),
                          .tokens = memory_of(outputs.tokens).as<const int64_t>()};
  std::array<Dims, LogprobsProblem::kOperands> strides{without_last(logits.strides),
                                                       outputs.tokens.strides};
  if (outputs.logprobs) {
    problem.logprobs = memory_of(*outputs.logprobs).as<float>();
    strides[LogprobsProblem::kLogprobs] = outputs.logprobs->strides;
  }
  if (outputs.top_ids && outputs.top_logprobs) {
    const View& ids = *outputs.top_ids;
    const View& values = *outputs.top_logprobs;
    run_topk(call, logits, {}, ids, axis);
    problem.num_top = ids.shape[axis];
    problem.top_ids = along_axis_as<int64_t>(ids, axis);
    problem.top_logprobs = along_axis_as<float>(values, axis);
    strides[LogprobsProblem::kTopIds] = without_last(ids.strides);
    strides[LogprobsProblem::kTopLogprobs] = without_last(values.strides);
  }
  problem.rows = fold_layout<LogprobsProblem::kOperands>(without_last(logits.shape), strides);
  call.run(&Backend::write_logprobs, problem);
}

}  // namespace

Dims check_sampled_logits(const Call& call, const ConstView& logits) {
  call.check_view("logits", logits);
  call.check_float("logits", logits);
  const int64_t vocabulary = logits.rank() == 0 ? 0 : logits.shape[logits.rank() - 1];
  if (vocabulary == 0 || vocabulary > kLargestVocabulary) {
    call.fail("logits", text(logits.shape),
              text("logits has shape ", logits.shape, ", but its last axis must hold from 1 to ",
                   kLargestVocabulary, " tokens."));
  }
  return without_last(logits.shape);
}

uint64_t fresh_seed(const Call& call) {
  uint64_t seed = 0;
  if (getentropy(&seed, sizeof seed) != 0) {
    call.fail<DeviceError>("seed", {}, "the operating system gave no entropy. Pass a seed.");
  }
  return seed;
}

void run_sample(Call& call, const ConstView& logits, SampleTargets targets,
                const SampleOptions& options) {
  if (options.on_invalid > OnInvalid::kFlag) {
    const auto number = static_cast<int64_t>(options.on_invalid);
    call.fail("on_invalid", number, text("on_invalid is ", number, ", which is no OnInvalid."));
  }
  Planner planner(call, logits);
  planner.add_filters(options);
  if (targets.outputs) {
    planner.add_randomness(options, targets.counts_steps);
    planner.add_outputs(*targets.outputs);
  }
  if (targets.probs) planner.add_probs(*targets.probs, logits.shape);
  SampleProblem& problem = planner.problem();
  if (problem.rows.count == 0) return;

  if (options.on_invalid == OnInvalid::kRaise) {
    problem.faults = call.fault_sink(
        "logits", logits,
        {.raise = raise_bad_row, .names_step = targets.counts_steps, .bound = problem.vocabulary});
    problem.faults.step = problem.step.value;
  }
  call.run(&Backend::sample, problem);
  if (targets.outputs && (targets.outputs->logprobs || targets.outputs->top_ids)) {
    write_logprobs(call, logits, *targets.outputs);
  }
  call.finish();
}

void sample(Context& context, const ConstView& logits, const View& tokens,
            const SampleOptions& options) {
  Call call(context, "sample");
  run_sample(call, logits, {.outputs = SampleOutputs{tokens}}, options);
}

void sample_with_logprobs(Context& context, const ConstView& logits, const SampleOutputs& outputs,
                          const SampleOptions& options) {
  Call call(context, "sample_with_logprobs");
  run_sample(call, logits, {.outputs = outputs}, options);
}

void sampling_probs(Context& context, const ConstView& logits, const View& probs,
                    const SampleOptions& options) {
  Call call(context, "sampling_probs");
  run_sample(call, logits, {.probs = probs}, options);
}

Sampler::Sampler(const SampleOptions& options) : options_(options) {
  if (!options.step) return;
  if (options.step->tensor) {
    throw ValueError({.op = "Sampler", .argument = "step"},
                     "step is a tensor, but a Sampler counts from one number.");
  }
  step_ = options.step->value;
}

void Sampler::sample(Context& context, const ConstView& logits, const View& tokens) {
  sample_with_logprobs(context, logits, {tokens});
}

void Sampler::sample_with_logprobs(Context& context, const ConstView& logits,
                                   const SampleOutputs& outputs) {
  Call call(context, "Sampler");
  options_.step = step_;
  run_sample(call, logits, {.outputs = outputs, .counts_steps = true}, options_);
  ++step_;
}

}  // namespace logitkit
