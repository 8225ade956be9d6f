// Sampling from options, from requests and by a sampler.
#include <utility>

#include "stress/recipes/recipes.h"

namespace logitkit::test {
namespace {

struct Logits {
  explicit Logits(Trial& t) : Logits(t, t.shape(1, LK_MAX_RANK)) {}
  Logits(Trial& t, const Sizes& sizes)
      : shape(sizes), rows(rows_of(shape)), view(values(t, float_type(t), shape)) {}

  Sizes shape;
  Sizes rows;
  const lk_const_view* view;
};

template <class Setting>
void set(Trial& t, Setting& setting, double value, const Sizes& rows) {
  constexpr bool kIsFloat = std::is_same_v<Setting, lk_number>;
  if (t.maybe()) setting.value = static_cast<decltype(setting.value)>(value);
  if (t.random().chance(0.15)) {
    const lk_dtype dtype = kIsFloat ? float_type(t) : id_type(t);
    setting.tensor = between(t, value, value, dtype, t.maybe() ? Sizes{} : rows);
  }
  t.may_spoil(setting.value, setting.tensor);
}

lk_sample_options& filters(Trial& t, const Logits& x) {
  lk_sample_options& o = t.sized(lk_sample_options_init);
  const int64_t vocabulary = x.shape.back();
  const auto list = [&](int64_t size) { return t.maybe() ? Sizes{size} : joined(x.rows, {size}); };
  o.on_invalid = t.maybe() ? LK_ON_INVALID_FLAG : LK_ON_INVALID_RAISE;
  set(t, o.temperature, t.random().pick({0.0, 0.7}), x.rows);
  set(t, o.top_k, t.random().pick({1, 3, 100}), x.rows);
  set(t, o.top_p, 0.9, x.rows);
  set(t, o.min_p, 0.05, x.rows);
  set(t, o.repetition_penalty, 1.2, x.rows);
  set(t, o.presence_penalty, 0.5, x.rows);
  set(t, o.frequency_penalty, 0.25, x.rows);
  // A ban may leave no token, which a valid call then must not raise.
  if (o.on_invalid == LK_ON_INVALID_FLAG) set(t, o.no_repeat_ngram_size, 2, x.rows);
  if (t.maybe()) {
    const Sizes shape = list(t.small_size());
    o.bias_ids = ids(t, shape, vocabulary, -1);
    o.bias_values = values(t, float_type(t), shape);
  }
  if (t.maybe()) o.prompt_ids = ids(t, list(t.small_size()), vocabulary + 3, -1);
  if (t.maybe()) o.output_ids = ids(t, list(t.small_size()), vocabulary, -1);
  if (t.maybe()) {
    const bool bits = t.maybe();
    o.allowed =
        between(t, 1, 1, bits ? LK_INT32 : LK_BOOL, list(bits ? vocabulary / 32 + 1 : vocabulary));
  }
  t.may_spoil(o.on_invalid, o.bias_ids, o.bias_values);
  return o;
}

const lk_sample_options* sample_options(Trial& t, const Logits& x, bool step_is_a_number = false) {
  lk_sample_options& o = filters(t, x);
  lk_unsigned& seed = *t.keep(lk_unsigned{t.random().bits()});
  lk_unsigned& step = *t.keep(lk_unsigned{1});
  set(t, seed, 42, x.rows);
  if (!step_is_a_number) set(t, step, 3, x.rows);
  o.seed = &seed;
  o.step = &step;
  t.may_spoil(o.seed, o.step, step.value);
  return &o;
}

const lk_sample_outputs* sample_outputs(Trial& t, const Logits& x) {
  lk_sample_outputs& o = t.sized(lk_sample_outputs_init);
  o.tokens = t.output(LK_INT64, x.rows);
  if (t.maybe()) o.status = t.output(LK_INT32, x.rows);
  if (t.maybe()) o.logprobs = t.output(LK_FLOAT32, x.rows);
  if (t.maybe()) {
    const Sizes shape = joined(x.rows, {std::min(t.small_size(), x.shape.back())});
    o.top_ids = t.output(LK_INT64, shape);
    o.top_logprobs = t.output(LK_FLOAT32, shape);
  }
  t.may_spoil(o.tokens, o.top_ids, o.top_logprobs);
  return &o;
}

void sample(Trial& t) {
  const Logits x(t);
  t.calls(lk_sample, {x.view, t.output(LK_INT64, x.rows), sample_options(t, x)});
}

void sample_with_logprobs(Trial& t) {
  const Logits x(t);
  t.calls(lk_sample_with_logprobs, {x.view, sample_outputs(t, x), sample_options(t, x)});
}

void sampling_probs(Trial& t) {
  const Logits x(t);
  t.calls(lk_sampling_probs, {x.view, t.output(LK_FLOAT32, x.shape), &filters(t, x)});
}

void verify_draft(Trial& t) {
  const Sizes shape = t.shape(2, LK_MAX_RANK);
  Logits x(t, with(shape, static_cast<int>(shape.size()) - 2, t.random().below(4) + 1));
  const Sizes places = std::exchange(x.rows, rows_of(x.rows));
  const Sizes draft = joined(x.rows, {places.back() - 1});
  t.calls(lk_verify_draft,
          {x.view, ids(t, draft, shape.back(), -1), t.output(LK_INT64, places),
           t.output(LK_INT64, x.rows), sample_options(t, x),
           t.maybe() ? between(t, 0, 1, float_type(t), joined(draft, {shape.back()})) : nullptr});
}

// A wrong count is one that is too small, or that no memory can hold.
template <class T>
void set_list(Trial& t, const T*& items, size_t& count, std::vector<T> list) {
  if (!t.maybe()) return;
  std::vector<T>& kept = *t.keep(std::move(list));
  items = kept.data();
  count = kept.size();
  t.may_spoil(items);
  t.may_become<size_t>(count, {0, size_t{1} << 62, SIZE_MAX});
  if constexpr (std::is_integral_v<T>) {
    t.may_spoil(kept[0]);
  } else {
    t.may_spoil(kept[0].id, kept[0].bias);
  }
}

void vary_request(Trial& t, lk_sample_request& r) {
  if (t.maybe()) r.temperature = 0;
  if (t.maybe()) r.top_k = 2;
  if (t.maybe()) r.top_p = 0.8;
  set_list(t, r.logit_bias, r.logit_bias_count, {{0, 2}});
  set_list(t, r.allowed, r.allowed_count, {-1, 5});
  set_list(t, r.prompt_ids, r.prompt_ids_count, {0, -1, 0});
  set_list(t, r.output_ids, r.output_ids_count, {0, 0});
  t.may_spoil(r.seed, r.step, r.temperature, r.top_k, r.top_p, r.min_p, r.repetition_penalty,
              r.presence_penalty, r.frequency_penalty, r.no_repeat_ngram_size);
  t.may_become<size_t>(r.size, {0, 12, SIZE_MAX});
}

void sample_requests(Trial& t) {
  const Logits x(t);
  lk_sample_request plain;
  lk_sample_request_init(&plain, sizeof plain);
  plain.seed = plain.step = t.number<uint64_t>(7);
  auto& requests = *t.keep(std::vector(std::min<int64_t>(count_of(x.rows), 1 << 15), plain));
  for (size_t row = 0; row < std::min<size_t>(requests.size(), 2); ++row) {
    vary_request(t, requests[row]);
  }
  struct Arguments {
    const lk_const_view* logits;
    const lk_sample_request* requests;
    size_t count;
    const lk_sample_outputs* outputs;
    lk_on_invalid on_invalid;
  };
  Arguments& a =
      *t.keep(Arguments{x.view, requests.data(), requests.size(), sample_outputs(t, x), t.maybe()});
  t.may_spoil(a.logits, a.requests, a.outputs, a.on_invalid);
  t.may_become<size_t>(a.count, {a.count / 2, size_t{1} << 62, SIZE_MAX});
  t.calls([&a](lk_context* context) {
    return lk_sample_requests(context, a.logits, a.requests, a.count, a.outputs, a.on_invalid);
  });
}

lk_status use_sampler(lk_context* context, const int* turn, const lk_sample_options* first,
                      const lk_sample_options* later, const lk_const_view* logits,
                      const lk_view* tokens, const lk_sample_outputs* outputs, uint64_t* step) {
  lk_sampler* sampler = nullptr;
  lk_status status = lk_sampler_create(given(turn, 0, &sampler), first);
  if (status == LK_OK) status = lk_sampler_sample(given(turn, 1, sampler), context, logits, tokens);
  if (status == LK_OK) status = lk_sampler_set_options(given(turn, 2, sampler), later);
  if (status == LK_OK)
    status = lk_sampler_sample_with_logprobs(given(turn, 3, sampler), context, logits, outputs);
  if (status == LK_OK) status = lk_sampler_step(given(turn, 4, sampler), step);
  lk_sampler_destroy(sampler);
  return status;
}

void sampler(Trial& t) {
  const Logits x(t);
  const lk_sample_options* options = sample_options(t, x, true);
  t.calls(use_sampler, {null_turn(t, 5), options, options, x.view, t.output(LK_INT64, x.rows),
                        sample_outputs(t, x), t.returns(t.keep<uint64_t>(0))});
}

}  // namespace

std::vector<COperator> sample_recipes() {
  return {{"sample", sample},
          {"sample_with_logprobs", sample_with_logprobs},
          {"sampling_probs", sampling_probs},
          {"verify_draft", verify_draft},
          {"sample_requests", sample_requests},
          {"sampler", sampler, {"Sampler", "sampler_"}}};
}

}  // namespace logitkit::test
