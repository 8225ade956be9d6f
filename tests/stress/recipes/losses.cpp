// Cross-entropy, log-probabilities and the divergence, of logits and of the fused head.
#include <span>
#include <utility>

#include "stress/recipes/recipes.h"
#include "support/matmul.h"

namespace logitkit::test {
namespace {

lk_cross_entropy_options& loss_options(Trial& t, int64_t classes) {
  lk_cross_entropy_options& o = t.sized(lk_cross_entropy_options_init);
  o.reduction = static_cast<lk_reduction>(t.random().below(3));
  if (t.maybe()) o.weight = between(t, 0.5, 2, float_type(t), {classes});
  if (t.maybe()) o.label_smoothing = 0.1;
  if (t.maybe()) o.logit_scale = 0.5;
  if (t.maybe()) o.softcap = t.number(3.0);
  if (t.maybe()) o.z_loss = 1e-3;
  if (o.reduction == LK_REDUCTION_MEAN && t.maybe()) o.normalizer = number_or_tensor(t, {});
  t.may_spoil(o.weight, o.dim, o.reduction, o.ignore_index, o.label_smoothing, o.logit_scale,
              o.z_loss);
  return o;
}

Sizes loss_shape(const lk_cross_entropy_options& options, const Sizes& positions) {
  return options.reduction == LK_REDUCTION_NONE ? positions : Sizes{};
}

struct Loss {
  explicit Loss(Trial& t)
      : x(t, 1), positions(without(x.shape, x.axis)), options(loss_options(t, x.size)) {
    options.dim = x.dim;
    shape = loss_shape(options, positions);
    input = values(t, x.dtype, x.shape);
    t.may_be_overwritten();
    if (t.random().chance(0.25)) soft_type = float_type(t);
    target = soft_type ? between(t, 0, 1, *soft_type, x.shape) : ids(t, positions, x.size, -100);
  }

  Sizes stats_shape() const { return {LK_CROSS_ENTROPY_STATS, count_of(positions)}; }

  Along x;
  Sizes positions;
  lk_cross_entropy_options& options;
  Sizes shape;
  const lk_const_view* input;
  const lk_const_view* target;
  std::optional<lk_dtype> soft_type;
};

void cross_entropy(Trial& t) {
  const Loss l(t);
  t.calls(lk_cross_entropy, {l.input, l.target, t.output(float_type(t), l.shape), &l.options});
}

void cross_entropy_with_grad(Trial& t) {
  const Loss l(t);
  t.calls(lk_cross_entropy_with_grad,
          {l.input, l.target, t.output(float_type(t), l.shape), t.output(l.x.dtype, l.x.shape),
           &l.options, upstream(t, l.shape)});
}

void cross_entropy_forward(Trial& t) {
  const Loss l(t);
  const lk_view* stats = t.output(real_type(l.x.dtype), l.stats_shape());
  t.is_dense();
  t.calls(lk_cross_entropy_forward,
          {l.input, l.target, t.output(float_type(t), l.shape), stats, &l.options});
}

void cross_entropy_backward(Trial& t) {
  const Loss l(t);
  const lk_const_view* stats = nullptr;
  if (t.maybe()) {
    stats = between(t, 4, 5, real_type(l.x.dtype), l.stats_shape());
    t.is_dense();
  }
  t.calls(lk_cross_entropy_backward,
          {l.input, l.target, stats, upstream(t, l.shape), t.output(l.x.dtype, l.x.shape),
           l.soft_type && t.maybe() ? t.output(*l.soft_type, l.x.shape) : nullptr, &l.options});
}

void cross_entropy_loss(Trial& t) {
  const Sizes shape = t.shape(2, LK_MAX_RANK);
  const Sizes positions = without(shape, 1);
  const bool each = t.maybe();
  std::string& reduction = *t.keep<std::string>(each ? "none" : t.random().pick({"mean", "sum"}));
  t.may_become(reduction[0], {'\0', 'M', '\xFF'});
  t.calls(lk_cross_entropy_loss,
          {values(t, float_type(t), shape), ids(t, positions, shape[1], -100),
           t.output(float_type(t), each ? positions : Sizes{}), reduction.c_str(), -100});
}

// The arguments that the four functions for log-probabilities share.
struct Scoring {
  Scoring(Trial& t, const Sizes& positions, int64_t classes)
      : rows(positions), options(t.sized(lk_token_logprobs_options_init)) {
    shape = t.maybe() ? joined(rows, {t.small_size()}) : rows;
    tokens = ids(t, shape, classes, -100);
    if (t.maybe()) options.temperature = 0.7;
    if (t.maybe()) options.softcap = t.number(3.0);
    if (t.maybe()) options.support = ids(t, joined(rows, {t.small_size()}), classes, -100);
    t.may_spoil(options.temperature, options.logit_scale, options.ignore_index, options.support);
  }

  const lk_view* summary(Trial& t) const {
    return t.maybe() ? t.output(float_type(t), rows) : nullptr;
  }

  const lk_token_logprobs_options* forward(Trial& t) const {
    if (t.maybe()) {
      if (t.maybe()) options.is_top1 = t.output(LK_BOOL, shape);
      options.mean_logit = summary(t);
      options.log_sum_sq_probs = summary(t);
    }
    return &options;
  }

  const lk_token_logprobs_options* backward(Trial& t) const {
    if (t.maybe()) {
      options.mean_logit_upstream = upstream(t, rows);
      options.log_sum_sq_probs_upstream = upstream(t, rows);
    }
    return &options;
  }

  Sizes rows;
  lk_token_logprobs_options& options;
  Sizes shape;
  const lk_const_view* tokens;
};

void token_logprobs(Trial& t) {
  const Sizes shape = t.shape(1, LK_MAX_RANK);
  const Scoring s(t, rows_of(shape), shape.back());
  t.calls(lk_token_logprobs, {values(t, float_type(t), shape), s.tokens,
                              t.output(float_type(t), s.shape), s.summary(t), s.forward(t)});
}

void token_logprobs_backward(Trial& t) {
  const Sizes shape = t.shape(1, LK_MAX_RANK);
  const Scoring s(t, rows_of(shape), shape.back());
  const lk_dtype dtype = float_type(t);
  t.calls(lk_token_logprobs_backward, {values(t, dtype, shape), s.tokens, upstream(t, s.shape),
                                       upstream(t, s.rows), t.output(dtype, shape), s.backward(t)});
}

// The options of a divergence whose student has these positions and classes.
struct Distillation {
  Distillation(Trial& t, const Sizes& rows, int64_t classes)
      : options(t.sized(lk_divergence_options_init)), teacher_classes(classes) {
    options.beta = t.random().pick({0.0, 0.3, 1.0});
    options.reduction = static_cast<lk_reduction>(t.random().below(3));
    if (t.maybe()) options.temperature = 2;
    if (t.maybe()) options.mask = MaskOf(t, rows, t.random().pick({LK_BOOL, LK_UINT8})).view;
    if (options.reduction == LK_REDUCTION_MEAN && t.maybe()) {
      options.normalizer = number_or_tensor(t, {});
    }
    if (classes > 2 && t.maybe()) {
      teacher_classes = classes - 1;
      options.vocab_size = t.number(classes - 2);
    }
    t.may_spoil(options.beta, options.temperature, options.mask, options.reduction);
    if (options.reduction == LK_REDUCTION_NONE) loss_shape = rows;
  }

  lk_divergence_options& options;
  int64_t teacher_classes;
  Sizes loss_shape;
};

template <bool kWithGrad>
void divergence(Trial& t) {
  const Sizes shape = t.shape(1, LK_MAX_RANK);
  const Distillation d(t, rows_of(shape), shape.back());
  const lk_dtype dtype = float_type(t);
  const lk_const_view* student = values(t, dtype, shape);
  const lk_const_view* teacher =
      values(t, t.maybe() ? float_type(t) : dtype, joined(rows_of(shape), {d.teacher_classes}));
  const lk_view* loss = t.output(float_type(t), d.loss_shape);
  if (!kWithGrad) return t.calls(lk_divergence, {student, teacher, loss, &d.options});
  t.calls(lk_divergence_with_grad,
          {student, teacher, loss, t.output(dtype, shape), &d.options, upstream(t, d.loss_shape)});
}

template <class Void, class CView>
BasicView<Void> from_c(const CView& view) {
  const auto rank = static_cast<size_t>(view.rank);
  const lk_metal_memory memory =
      view.device.type == LK_METAL
          ? *static_cast<const lk_metal_memory*>(view.data)
          : lk_metal_memory{const_cast<void*>(static_cast<const void*>(view.data))};
  return {memory.buffer,
          static_cast<DType>(view.dtype),
          Dims(std::span(view.shape, rank)),
          Dims(std::span(view.strides, rank)),
          {static_cast<DeviceType>(view.device.type), view.device.index},
          memory.offset};
}

void lend_products(Trial& t, lk_linear_options& o) {
  const bool half_to_half = t.maybe();
  o.user_data = t.keep(std::make_unique<PlainMatmul>(half_to_half, t.maybe()))->get();
  o.supports = [](void* matmul, lk_dtype operands, lk_dtype out) {
    return static_cast<PlainMatmul*>(matmul)->supports(static_cast<DType>(operands),
                                                       static_cast<DType>(out));
  };
  o.multiply = [](void* matmul, const lk_product* p) {
    static_cast<PlainMatmul*>(matmul)->multiply({from_c<const void>(p->a), from_c<const void>(p->b),
                                                 from_c<void>(p->out), p->accumulate, p->stream});
    return 0;
  };
  t.may_become(o.supports, {nullptr, [](void*, lk_dtype, lk_dtype) { return false; }});
  t.may_become(o.multiply, {nullptr, [](void*, const lk_product*) { return 7; }});
}

struct Head {
  explicit Head(Trial& t) : dtype(float_type(t)), linear(t.sized(lk_linear_options_init)) {
    const Sizes logits = t.shape(1, LK_MAX_RANK);
    rows = rows_of(logits);
    classes = logits.back();
    width = t.is_large() ? 2 : t.small_size();
    input = values(t, dtype, joined(rows, {width}));
    weight = values(t, dtype, {classes, width});
    if (t.maybe()) linear.linear_bias = values(t, dtype, {classes});
    if (t.maybe()) linear.logits_dtype = t.number(real_type(dtype));
    // A chunk for each of thousands of tokens would take long.
    if (count_of(rows) < 100 && t.maybe()) linear.workspace_bytes = t.number<int64_t>(2048);
    t.may_spoil(linear.linear_bias);
    lend_products(t, linear);
  }

  const lk_const_view* target(Trial& t) const { return ids(t, rows, classes, -100); }

  const lk_linear_grads* grads(Trial& t) const {
    const auto grad = [&](const Sizes& shape) {
      return t.random().chance(0.2) ? nullptr
                                    : t.output(t.maybe() ? real_type(dtype) : dtype, shape);
    };
    return t.keep(lk_linear_grads{grad(joined(rows, {width})), grad({classes, width}),
                                  linear.linear_bias != nullptr ? grad({classes}) : nullptr});
  }

  lk_dtype dtype;
  lk_linear_options& linear;
  Sizes rows;
  int64_t classes;
  int64_t width;
  const lk_const_view* input;
  const lk_const_view* weight;
};

const lk_token_stats* token_stats(Trial& t) {
  if (!t.maybe()) return nullptr;
  lk_token_stats& stats = *t.keep(lk_token_stats{});
  t.output_in(stats.counted, LK_INT64, {});
  t.output_in(stats.correct, LK_INT64, {});
  t.output_in(stats.entropy, float_type(t), {});
  return &stats;
}

void linear_cross_entropy(Trial& t) {
  const Head h(t);
  const lk_cross_entropy_options& options = loss_options(t, h.classes);
  t.calls(lk_linear_cross_entropy,
          {h.input, h.weight, h.target(t), t.output(float_type(t), loss_shape(options, h.rows)),
           &options, &h.linear, token_stats(t)});
}

void linear_cross_entropy_with_grad(Trial& t) {
  const Head h(t);
  const lk_cross_entropy_options& options = loss_options(t, h.classes);
  const Sizes shape = loss_shape(options, h.rows);
  t.calls(lk_linear_cross_entropy_with_grad,
          {h.input, h.weight, h.target(t), t.output(float_type(t), shape), h.grads(t), &options,
           &h.linear, upstream(t, shape), token_stats(t)});
}

void linear_token_logprobs(Trial& t) {
  const Head h(t);
  const Scoring s(t, h.rows, h.classes);
  t.calls(lk_linear_token_logprobs, {h.input, h.weight, s.tokens, t.output(float_type(t), s.shape),
                                     s.summary(t), s.forward(t), &h.linear});
}

void linear_token_logprobs_backward(Trial& t) {
  const Head h(t);
  const Scoring s(t, h.rows, h.classes);
  t.calls(lk_linear_token_logprobs_backward,
          {h.input, h.weight, s.tokens, upstream(t, s.shape), upstream(t, s.rows), h.grads(t),
           s.backward(t), &h.linear});
}

const lk_model_head* model_head(Trial& t, const lk_const_view* hidden, const lk_const_view* weight,
                                const lk_const_view* bias) {
  lk_model_head& head = t.sized(lk_model_head_init);
  head.hidden = hidden;
  head.weight = weight;
  head.bias = bias;
  if (t.maybe()) head.logit_scale = 0.5;
  if (t.maybe()) head.softcap = t.number(3.0);
  t.may_spoil(head.hidden, head.weight, head.bias, head.logit_scale);
  return &head;
}

template <bool kWithGrad>
void linear_divergence(Trial& t) {
  const Head h(t);
  const Distillation d(t, h.rows, h.classes);
  const lk_linear_grads* grads = kWithGrad ? h.grads(t) : nullptr;
  const lk_model_head* student =
      model_head(t, h.input, h.weight, std::exchange(h.linear.linear_bias, nullptr));
  const lk_dtype dtype = h.linear.logits_dtype == nullptr ? float_type(t) : h.dtype;
  const lk_const_view* hidden = values(t, dtype, joined(h.rows, {3}));
  const lk_const_view* weight = values(t, dtype, {d.teacher_classes, 3});
  const lk_model_head* teacher =
      model_head(t, hidden, weight, t.maybe() ? values(t, dtype, {d.teacher_classes}) : nullptr);
  const lk_view* loss = t.output(float_type(t), d.loss_shape);
  const lk_view* entropy = t.maybe() ? t.output(float_type(t), h.rows) : nullptr;
  if (!kWithGrad) {
    return t.calls(lk_linear_divergence, {student, teacher, loss, &d.options, &h.linear, entropy});
  }
  t.calls(lk_linear_divergence_with_grad, {student, teacher, loss, grads, &d.options, &h.linear,
                                           upstream(t, d.loss_shape), entropy});
}

}  // namespace

std::vector<COperator> loss_recipes() {
  return {{"cross_entropy", cross_entropy},
          {"cross_entropy_with_grad", cross_entropy_with_grad},
          {"cross_entropy_forward", cross_entropy_forward},
          {"cross_entropy_backward", cross_entropy_backward},
          {"cross_entropy_loss", cross_entropy_loss},
          {"token_logprobs", token_logprobs},
          {"token_logprobs_backward", token_logprobs_backward},
          {"linear_cross_entropy", linear_cross_entropy},
          {"linear_cross_entropy_with_grad", linear_cross_entropy_with_grad},
          {"linear_token_logprobs", linear_token_logprobs},
          {"linear_token_logprobs_backward", linear_token_logprobs_backward},
          {"divergence", divergence<false>},
          {"divergence_with_grad", divergence<true>},
          {"linear_divergence", linear_divergence<false>},
          {"linear_divergence_with_grad", linear_divergence<true>}};
}

}  // namespace logitkit::test
