#include "logitkit/sample.h"

#include <cstdint>
#include <span>
#include <vector>

#include "c_api/entry.h"

using namespace logitkit;
using namespace logitkit::c_api;

struct lk_sampler {  // NOLINT(readability-identifier-naming)
  Sampler sampler;
};

static_assert(LK_SAMPLE_ALL_MASKED == static_cast<int>(SampleStatus::kAllMasked));

namespace {

lk_sample_options default_options() {
  const SampleOptions options;
  return {.on_invalid = static_cast<lk_on_invalid>(options.on_invalid),
          .temperature = {options.temperature.value},
          .top_k = {options.top_k.value},
          .top_p = {options.top_p.value},
          .min_p = {options.min_p.value},
          .repetition_penalty = {options.repetition_penalty.value},
          .presence_penalty = {options.presence_penalty.value},
          .frequency_penalty = {options.frequency_penalty.value}};
}

lk_sample_request default_request() {
  const SampleRequest request;
  return {.temperature = request.temperature,
          .top_k = request.top_k,
          .top_p = request.top_p,
          .min_p = request.min_p,
          .repetition_penalty = request.repetition_penalty,
          .presence_penalty = request.presence_penalty,
          .frequency_penalty = request.frequency_penalty};
}

template <class Setting>
auto per_row(const Entry& c, const char* name, const Setting& given) {
  using Result = PerRow<decltype(given.value)>;
  return given.tensor == nullptr ? Result(given.value) : Result(c.view(name, given.tensor));
}

SampleOptions sample_options(const Entry& c, const lk_sample_options* given) {
  const lk_sample_options o = c.sized("options", given, default_options());
  SampleOptions options{
      .on_invalid = c.choice("on_invalid", o.on_invalid, OnInvalid::kFlag),
      .temperature = per_row(c, "temperature", o.temperature),
      .top_k = per_row(c, "top_k", o.top_k),
      .top_p = per_row(c, "top_p", o.top_p),
      .min_p = per_row(c, "min_p", o.min_p),
      .bias_ids = c.optional_view("bias_ids", o.bias_ids),
      .bias_values = c.optional_view("bias_values", o.bias_values),
      .allowed = c.optional_view("allowed", o.allowed),
      .prompt_ids = c.optional_view("prompt_ids", o.prompt_ids),
      .output_ids = c.optional_view("output_ids", o.output_ids),
      .repetition_penalty = per_row(c, "repetition_penalty", o.repetition_penalty),
      .presence_penalty = per_row(c, "presence_penalty", o.presence_penalty),
      .frequency_penalty = per_row(c, "frequency_penalty", o.frequency_penalty),
      .no_repeat_ngram_size = per_row(c, "no_repeat_ngram_size", o.no_repeat_ngram_size)};
  if (o.seed != nullptr) options.seed = per_row(c, "seed", *o.seed);
  if (o.step != nullptr) options.step = per_row(c, "step", *o.step);
  return options;
}

SampleOutputs sample_outputs(const Entry& c, const lk_sample_outputs* given) {
  const lk_sample_outputs o = c.sized("outputs", &c.required("outputs", given), {});
  return {.tokens = c.view("tokens", o.tokens),
          .status = c.optional_view("status", o.status),
          .logprobs = c.optional_view("logprobs", o.logprobs),
          .top_ids = c.optional_view("top_ids", o.top_ids),
          .top_logprobs = c.optional_view("top_logprobs", o.top_logprobs)};
}

void check_list(const Entry& c, const char* name, const void* items, size_t count) {
  if (count > 0 && items == nullptr) c.fail(name, {}, "is null.");
  // This keeps count * size from overflowing for every type that an element is converted to. A
  // request is the largest of them.
  if (count > PTRDIFF_MAX / sizeof(SampleRequest)) {
    c.fail(name, uint64_t{count}, text("has a count of ", count, ", which no memory can hold."));
  }
}

template <class T>
std::optional<std::span<const T>> list(const Entry& c, const char* name, const T* items,
                                       size_t count) {
  check_list(c, name, items, count);
  return items == nullptr ? std::nullopt : std::optional(std::span(items, count));
}

// The result points into `biases`, which this fills.
SampleRequest sample_request(const Entry& c, const lk_sample_request& r,
                             std::vector<TokenBias>& biases) {
  if (const auto given = list(c, "logit_bias", r.logit_bias, r.logit_bias_count)) {
    for (const lk_token_bias& bias : *given) biases.push_back({bias.id, bias.bias});
  }
  const auto prompt_ids = list(c, "prompt_ids", r.prompt_ids, r.prompt_ids_count);
  return {.seed = optional_value(r.seed),
          .step = optional_value(r.step),
          .temperature = r.temperature,
          .top_k = r.top_k,
          .top_p = r.top_p,
          .min_p = r.min_p,
          .logit_bias = biases,
          .allowed = list(c, "allowed", r.allowed, r.allowed_count),
          .prompt_ids = prompt_ids.value_or(std::span<const int64_t>()),
          .output_ids = list(c, "output_ids", r.output_ids, r.output_ids_count),
          .repetition_penalty = r.repetition_penalty,
          .presence_penalty = r.presence_penalty,
          .frequency_penalty = r.frequency_penalty,
          .no_repeat_ngram_size = r.no_repeat_ngram_size};
}

}  // namespace

void lk_sample_options_init(lk_sample_options* options, size_t size) {
  initialize(options, size, default_options());
}

void lk_sample_outputs_init(lk_sample_outputs* outputs, size_t size) {
  initialize(outputs, size, {});
}

void lk_sample_request_init(lk_sample_request* request, size_t size) {
  initialize(request, size, default_request());
}

lk_status lk_sample(lk_context* context, const lk_const_view* logits, const lk_view* tokens,
                    const lk_sample_options* options) {
  return enter("sample", [&](const Entry& c) {
    sample(c.context(context), c.view("logits", logits), c.view("tokens", tokens),
           sample_options(c, options));
  });
}

lk_status lk_sample_with_logprobs(lk_context* context, const lk_const_view* logits,
                                  const lk_sample_outputs* outputs,
                                  const lk_sample_options* options) {
  return enter("sample_with_logprobs", [&](const Entry& c) {
    sample_with_logprobs(c.context(context), c.view("logits", logits), sample_outputs(c, outputs),
                         sample_options(c, options));
  });
}

lk_status lk_sampling_probs(lk_context* context, const lk_const_view* logits, const lk_view* probs,
                            const lk_sample_options* options) {
  return enter("sampling_probs", [&](const Entry& c) {
    sampling_probs(c.context(context), c.view("logits", logits), c.view("probs", probs),
                   sample_options(c, options));
  });
}

lk_status lk_verify_draft(lk_context* context, const lk_const_view* logits,
                          const lk_const_view* draft_ids, const lk_view* tokens,
                          const lk_view* counts, const lk_sample_options* options,
                          const lk_const_view* draft_probs) {
  return enter("verify_draft", [&](const Entry& c) {
    verify_draft(c.context(context), c.view("logits", logits), c.view("draft_ids", draft_ids),
                 c.view("tokens", tokens), c.view("counts", counts), sample_options(c, options),
                 c.optional_view("draft_probs", draft_probs));
  });
}

lk_status lk_sample_requests(lk_context* context, const lk_const_view* logits,
                             const lk_sample_request* requests, size_t count,
                             const lk_sample_outputs* outputs, lk_on_invalid on_invalid) {
  return enter("sample_requests", [&](const Entry& c) {
    check_list(c, "requests", requests, count);
    std::vector<std::vector<TokenBias>> biases(count);
    std::vector<SampleRequest> converted(count);
    const lk_sample_request* next = requests;
    for (size_t row = 0; row < count; ++row) {
      const auto request = c.sized("requests", next, default_request());
      converted[row] = sample_request(c, request, biases[row]);
      // The array's elements have the size that the caller's header gave them.
      next = reinterpret_cast<const lk_sample_request*>(reinterpret_cast<const char*>(next) +
                                                        request.size);
    }
    sample_requests(c.context(context), c.view("logits", logits), converted,
                    sample_outputs(c, outputs),
                    c.choice("on_invalid", on_invalid, OnInvalid::kFlag));
  });
}

lk_status lk_sampler_create(lk_sampler** sampler, const lk_sample_options* options) {
  return enter("sampler_create", [&](const Entry& c) {
    c.required("sampler", sampler) = nullptr;
    *sampler = new lk_sampler{Sampler(sample_options(c, options))};
  });
}

void lk_sampler_destroy(lk_sampler* sampler) { delete sampler; }

lk_status lk_sampler_set_options(lk_sampler* sampler, const lk_sample_options* options) {
  return enter("sampler_set_options", [&](const Entry& c) {
    c.required("sampler", sampler).sampler.options() = sample_options(c, options);
  });
}

lk_status lk_sampler_step(const lk_sampler* sampler, uint64_t* step) {
  return enter("sampler_step", [&](const Entry& c) {
    c.required("step", step) = c.required("sampler", sampler).sampler.step();
  });
}

lk_status lk_sampler_sample(lk_sampler* sampler, lk_context* context, const lk_const_view* logits,
                            const lk_view* tokens) {
  return enter("sampler_sample", [&](const Entry& c) {
    Sampler& given = c.required("sampler", sampler).sampler;
    given.sample(c.context(context), c.view("logits", logits), c.view("tokens", tokens));
  });
}

lk_status lk_sampler_sample_with_logprobs(lk_sampler* sampler, lk_context* context,
                                          const lk_const_view* logits,
                                          const lk_sample_outputs* outputs) {
  return enter("sampler_sample_with_logprobs", [&](const Entry& c) {
    Sampler& given = c.required("sampler", sampler).sampler;
    given.sample_with_logprobs(c.context(context), c.view("logits", logits),
                               sample_outputs(c, outputs));
  });
}
