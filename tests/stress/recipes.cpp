// A valid call of each function of the C interface, with any of its options.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <span>

#include "stress/trial.h"
#include "support/matmul.h"

namespace logitkit::test {
namespace {

// ---- Shapes and tensors ----

Sizes without(Sizes shape, int axis) {
  if (!shape.empty()) shape.erase(shape.begin() + axis);
  return shape;
}

Sizes with(Sizes shape, int axis, int64_t size) {
  if (!shape.empty()) shape[axis] = size;
  return shape;
}

Sizes joined(Sizes front, const Sizes& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

Sizes rows_of(const Sizes& shape) { return {shape.begin(), shape.end() - 1}; }

lk_dtype float_type(Trial& t) {
  return t.random().pick({LK_FLOAT16, LK_BFLOAT16, LK_FLOAT32, LK_FLOAT64});
}

lk_dtype real_type(lk_dtype dtype) { return dtype == LK_FLOAT64 ? LK_FLOAT64 : LK_FLOAT32; }

lk_dtype any_type(Trial& t) { return static_cast<lk_dtype>(t.random().below(LK_FLOAT8 + 1)); }

lk_dtype gradient_type(Trial& t) {
  return t.random().chance(0.2) ? t.random().pick({LK_COMPLEX64, LK_COMPLEX128}) : float_type(t);
}

// Without uint8, which some operators refuse. Spoilers bring it in.
lk_dtype id_type(Trial& t) {
  return t.random().pick({LK_INT8, LK_INT16, LK_UINT16, LK_INT32, LK_UINT32, LK_INT64, LK_UINT64});
}

const lk_const_view* between(Trial& t, double low, double high, lk_dtype dtype,
                             const Sizes& shape) {
  return t.input(dtype, shape,
                 [=](Random& random, int64_t) { return low + (high - low) * random.uniform(); });
}

const lk_const_view* values(Trial& t, lk_dtype dtype, const Sizes& shape) {
  return between(t, -4, 4, dtype, shape);
}

const lk_const_view* table(Trial& t, lk_dtype dtype, const Sizes& shape) {
  const lk_const_view* view = values(t, dtype, shape);
  t.is_table();
  return view;
}

// One in five is `padding`, if the dtype has a sign.
const lk_const_view* ids(Trial& t, const Sizes& shape, int64_t bound, int64_t padding = 0) {
  const lk_dtype dtype = id_type(t);
  const int64_t end = std::clamp<int64_t>(bound, 1, dtype == LK_INT8 ? INT8_MAX : INT16_MAX);
  const bool pads = dtype % 2 == 1;
  return t.input(dtype, shape, [=](Random& random, int64_t) {
    return static_cast<double>(pads && random.chance(0.2) ? padding : random.below(end));
  });
}

// Selects the first of every `period` elements.
struct MaskOf {
  MaskOf(Trial& t, const Sizes& shape, lk_dtype dtype) {
    const int64_t period = t.random().pick({1, 2, 3, 100});
    const int64_t count = count_of(shape);
    selected = count == 0 ? 0 : (count - 1) / period + 1;
    view = t.input(dtype, shape, [=](Random&, int64_t i) { return i % period == 0 ? 1.0 : 0.0; });
  }

  const lk_const_view* view;
  int64_t selected;
};

// A tensor's shape and dtype, and one of its axes.
struct Along {
  explicit Along(Trial& t, int lowest_rank = 0)
      : shape(t.shape(lowest_rank, LK_MAX_RANK)), dtype(float_type(t)) {
    const int rank = std::max(static_cast<int>(shape.size()), 1);
    axis = t.random().chance(0.5) ? rank - 1 : static_cast<int>(t.random().below(rank));
    dim = t.maybe() ? axis - rank : axis;
    size = shape.empty() ? 1 : shape[axis];
    reduced = t.maybe() ? with(shape, axis, 1) : without(shape, axis);
  }

  Sizes shape;
  lk_dtype dtype;
  int axis;
  int32_t dim;
  int64_t size;
  Sizes reduced;
};

// A positive number, or a tensor of `shape` of them.
const lk_number* number_or_tensor(Trial& t, const Sizes& shape) {
  lk_number& number = *t.keep(lk_number{0.5});
  if (t.maybe()) number.tensor = between(t, 1, 2, float_type(t), shape);
  t.may_spoil(number.value, number.tensor);
  return &number;
}

const lk_number* upstream(Trial& t, const Sizes& shape) {
  return t.maybe() ? nullptr : number_or_tensor(t, t.maybe() ? Sizes{} : shape);
}

// ---- Losses ----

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

const lk_token_logprobs_options* logprobs_options(Trial& t) {
  lk_token_logprobs_options& o = t.sized(lk_token_logprobs_options_init);
  if (t.maybe()) o.temperature = 0.7;
  if (t.maybe()) o.softcap = t.number(3.0);
  t.may_spoil(o.temperature, o.logit_scale, o.ignore_index);
  return &o;
}

void token_logprobs(Trial& t) {
  const Sizes shape = t.shape(1, LK_MAX_RANK);
  const Sizes rows = rows_of(shape);
  t.calls(lk_token_logprobs,
          {values(t, float_type(t), shape), ids(t, rows, shape.back(), -100),
           t.output(float_type(t), rows), t.maybe() ? nullptr : t.output(float_type(t), rows),
           logprobs_options(t)});
}

void token_logprobs_backward(Trial& t) {
  const Sizes shape = t.shape(1, LK_MAX_RANK);
  const Sizes rows = rows_of(shape);
  const lk_dtype dtype = float_type(t);
  t.calls(lk_token_logprobs_backward,
          {values(t, dtype, shape), ids(t, rows, shape.back(), -100), upstream(t, rows),
           upstream(t, rows), t.output(dtype, shape), logprobs_options(t)});
}

// ---- The fused head ----

template <class Void, class CView>
BasicView<Void> from_c(const CView& view) {
  const auto rank = static_cast<size_t>(view.rank);
  return {view.data,
          static_cast<DType>(view.dtype),
          Dims(std::span(view.shape, rank)),
          Dims(std::span(view.strides, rank)),
          {static_cast<DeviceType>(view.device.type), view.device.index}};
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
    target = ids(t, rows, classes, -100);
    if (t.maybe()) linear.linear_bias = values(t, dtype, {classes});
    if (t.maybe()) linear.logits_dtype = t.number(real_type(dtype));
    // A chunk for each of thousands of tokens would take long.
    if (count_of(rows) < 100 && t.maybe()) linear.workspace_bytes = t.number<int64_t>(2048);
    t.may_spoil(linear.linear_bias);
    lend_products(t, linear);
  }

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
  const lk_const_view* target;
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
          {h.input, h.weight, h.target, t.output(float_type(t), loss_shape(options, h.rows)),
           &options, &h.linear, token_stats(t)});
}

void linear_cross_entropy_with_grad(Trial& t) {
  const Head h(t);
  const lk_cross_entropy_options& options = loss_options(t, h.classes);
  const Sizes shape = loss_shape(options, h.rows);
  t.calls(lk_linear_cross_entropy_with_grad,
          {h.input, h.weight, h.target, t.output(float_type(t), shape), h.grads(t), &options,
           &h.linear, upstream(t, shape), token_stats(t)});
}

void linear_token_logprobs(Trial& t) {
  const Head h(t);
  t.calls(lk_linear_token_logprobs,
          {h.input, h.weight, h.target, t.output(float_type(t), h.rows),
           t.maybe() ? nullptr : t.output(float_type(t), h.rows), logprobs_options(t), &h.linear});
}

void linear_token_logprobs_backward(Trial& t) {
  const Head h(t);
  t.calls(lk_linear_token_logprobs_backward,
          {h.input, h.weight, h.target, upstream(t, h.rows), upstream(t, h.rows), h.grads(t),
           logprobs_options(t), &h.linear});
}

// ---- Ids ----

void check_indices(Trial& t) {
  lk_check_indices_options& options = t.sized(lk_check_indices_options_init);
  if (t.maybe()) options.ignore_index = t.number<int64_t>(-1);
  const int64_t size = t.small_size();
  t.calls(lk_check_indices,
          {ids(t, t.shape(0, LK_MAX_RANK), size, options.ignore_index != nullptr ? -1 : 0), size,
           &options});
}

// The shapes of a lookup's table and result, and its ids.
struct Lookup {
  Sizes table;
  Sizes result;
  const lk_const_view* ids;
  int32_t dim = 0;
};

// At most one of the table's and the list's sizes is long, unless the trial is to be large.
int64_t list_length(Trial& t, const Sizes& rest) {
  return t.is_large()                       ? 70000 / count_of(rest) + 1
         : count_of(rest) < 20 && t.maybe() ? 300
                                            : t.small_size();
}

Lookup embedding_lookup(Trial& t) {
  const Sizes result = t.shape(1, LK_MAX_RANK);
  const int64_t rows = t.maybe() && result.back() < 300 ? 300 : t.small_size();
  return {{rows, result.back()}, result, ids(t, rows_of(result), rows)};
}

const lk_embedding_options* embedding_options(Trial& t) {
  lk_embedding_options& options = t.sized(lk_embedding_options_init);
  if (t.maybe()) options.padding_idx = t.number(t.random().pick<int64_t>({0, -1}));
  return &options;
}

void embedding(Trial& t) {
  const Lookup l = embedding_lookup(t);
  const lk_dtype dtype = any_type(t);
  t.calls(lk_embedding,
          {l.ids, table(t, dtype, l.table), t.output(dtype, l.result), embedding_options(t)});
}

void embedding_backward(Trial& t) {
  const Lookup l = embedding_lookup(t);
  const lk_dtype dtype = gradient_type(t);
  t.calls(lk_embedding_backward,
          {l.ids, values(t, dtype, l.result), t.output(dtype, l.table), embedding_options(t)});
}

Lookup axis_lookup(Trial& t, bool per_element) {
  const Along x(t);
  const int64_t length = x.shape.empty() ? 1 : list_length(t, without(x.shape, x.axis));
  const Sizes result = with(x.shape, x.axis, length);
  return {x.shape, result, ids(t, per_element ? result : Sizes{length}, x.size), x.dim};
}

template <auto kFunction, bool kPerElement>
void along_axis(Trial& t) {
  const Lookup l = axis_lookup(t, kPerElement);
  const lk_dtype dtype = any_type(t);
  t.calls(kFunction, {table(t, dtype, l.table), l.dim, l.ids, t.output(dtype, l.result)});
}

template <auto kFunction, bool kPerElement>
void along_axis_backward(Trial& t) {
  const Lookup l = axis_lookup(t, kPerElement);
  const lk_dtype dtype = gradient_type(t);
  t.calls(kFunction, {l.dim, l.ids, values(t, dtype, l.result), t.output(dtype, l.table)});
}

Lookup key_lookup(Trial& t) {
  const Sizes shape = t.shape(1, LK_MAX_RANK - 1);
  if (t.maybe()) {
    const Sizes rest = without(shape, 0);
    const Sizes key = t.is_large() || t.maybe() ? Sizes{list_length(t, rest)}
                      : t.maybe()               ? Sizes{}
                                                : Sizes{2, t.small_size()};
    return {shape, joined(key, rest), ids(t, key, shape[0], -1)};
  }
  const auto split = shape.begin() + t.random().below(std::ssize(shape) + 1);
  const MaskOf mask(t, {shape.begin(), split}, LK_BOOL);
  return {shape, joined({mask.selected}, {split, shape.end()}), mask.view};
}

void index_shape(Trial& t) {
  const Lookup l = key_lookup(t);
  auto* shape = t.keep(lk_dims{});
  t.returns(&shape->rank);
  t.returns(&shape->values);
  t.calls(lk_index_shape, {table(t, any_type(t), l.table), l.ids, shape});
}

void index(Trial& t) {
  const Lookup l = key_lookup(t);
  const lk_dtype dtype = any_type(t);
  t.calls(lk_index, {table(t, dtype, l.table), l.ids, t.output(dtype, l.result)});
}

void index_backward(Trial& t) {
  const Lookup l = key_lookup(t);
  const lk_dtype dtype = gradient_type(t);
  t.calls(lk_index_backward, {l.ids, values(t, dtype, l.result), t.output(dtype, l.table)});
}

// The input or the mask may broadcast along the first axis.
Lookup mask_lookup(Trial& t) {
  const Sizes shape = t.shape(0, LK_MAX_RANK);
  const bool repeats = !shape.empty() && t.random().chance(0.2);
  const MaskOf mask(t, repeats ? without(shape, 0) : shape, t.maybe() ? LK_UINT8 : LK_BOOL);
  return {!repeats && t.maybe() ? with(shape, 0, 1) : shape,
          {count_of({repeats ? shape[0] : 1, mask.selected})},
          mask.view};
}

int64_t* count(Trial& t) { return t.returns(t.keep<int64_t>(0)); }

void masked_select_size(Trial& t) {
  const Lookup l = mask_lookup(t);
  t.calls(lk_masked_select_size, {values(t, any_type(t), l.table), l.ids, count(t)});
}

void masked_select(Trial& t) {
  const Lookup l = mask_lookup(t);
  const lk_dtype dtype = any_type(t);
  t.calls(lk_masked_select,
          {values(t, dtype, l.table), l.ids, t.output(dtype, l.result), count(t)});
}

void masked_select_backward(Trial& t) {
  const Lookup l = mask_lookup(t);
  const lk_dtype dtype = gradient_type(t);
  t.calls(lk_masked_select_backward, {l.ids, values(t, dtype, l.result), t.output(dtype, l.table)});
}

// ---- Rows ----

template <auto kFunction>
void search(Trial& t) {
  const Along x(t);
  const bool whole = t.random().chance(0.25);
  t.calls(kFunction, {values(t, x.dtype, x.shape), t.output(LK_INT64, whole ? Sizes{} : x.reduced),
                      whole ? LK_NO_DIM : x.dim});
}

template <auto kFunction>
void extreme(Trial& t) {
  const Along x(t);
  t.calls(kFunction, {values(t, x.dtype, x.shape), t.output(x.dtype, x.reduced),
                      t.output(LK_INT64, x.reduced), x.dim});
}

int64_t draw_k(Trial& t, int64_t size) {
  return std::min(size, t.random().pick<int64_t>({1, 2, 5, 40, 300, INT64_MAX}));
}

void topk(Trial& t) {
  const Along x(t);
  const int64_t k = draw_k(t, x.size);
  const Sizes shape = with(x.shape, x.axis, k);
  t.calls(lk_topk, {values(t, x.dtype, x.shape), k, t.output(x.dtype, shape),
                    t.output(LK_INT64, shape), x.dim});
}

void topk_backward(Trial& t) {
  const Along x(t, 1);
  const int64_t k = draw_k(t, x.size);
  const Sizes shape = k == 1 ? x.reduced : with(x.shape, x.axis, k);
  const int64_t inner =
      std::max<int64_t>(count_of({x.shape.begin() + x.axis + 1, x.shape.end()}), 1);
  const auto distinct = [=](Random&, int64_t i) {
    return static_cast<double>(i / inner % std::max<int64_t>(k, 1));
  };
  t.calls(lk_topk_backward, {t.input(LK_INT64, shape, distinct), values(t, x.dtype, shape),
                             t.output(x.dtype, x.shape), x.dim});
}

template <auto kFunction, bool kReduces = false>
void normalize(Trial& t) {
  const Along x(t);
  t.calls(kFunction,
          {values(t, x.dtype, x.shape), t.output(x.dtype, kReduces ? x.reduced : x.shape), x.dim});
}

template <auto kFunction, bool kReduces = false>
void normalize_backward(Trial& t) {
  const Along x(t);
  t.calls(kFunction,
          {values(t, x.dtype, x.shape), values(t, x.dtype, kReduces ? x.reduced : x.shape),
           t.output(x.dtype, x.shape), x.dim});
}

// ---- Sampling ----

struct Logits {
  explicit Logits(Trial& t)
      : shape(t.shape(1, LK_MAX_RANK)),
        rows(rows_of(shape)),
        view(values(t, float_type(t), shape)) {}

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
  if (t.maybe()) {
    const Sizes shape = list(t.small_size());
    o.bias_ids = ids(t, shape, vocabulary, -1);
    o.bias_values = values(t, float_type(t), shape);
  }
  if (t.maybe()) o.prompt_ids = ids(t, list(t.small_size()), vocabulary, -1);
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
              r.presence_penalty, r.frequency_penalty);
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

// ---- Objects, and the rest ----

// Which of an object's `count` calls gets null in its place: none, unless it is spoiled.
const int* null_turn(Trial& t, int count) {
  std::vector<int> turns(count);
  std::iota(turns.begin(), turns.end(), 0);
  int* turn = t.keep(-1);
  t.may_become(*turn, turns);
  return turn;
}

template <class T>
T* given(const int* null_turn, int turn, T* object) {
  return null_turn != nullptr && *null_turn == turn ? nullptr : object;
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

lk_status use_context(lk_context* /*unused*/, const int* turn, const lk_context_options* options,
                      int32_t num_threads, int32_t* threads_out, size_t* bytes_out,
                      const lk_build_info** info, lk_device_type device) {
  if (device != LK_CPU && device != LK_CUDA) {
    EXPECT_FALSE(lk_has_builtin_matmul(device));
  }
  lk_context* context = nullptr;
  lk_status status = lk_context_create(given(turn, 0, &context), options);
  if (status == LK_OK) status = lk_context_set_num_threads(given(turn, 1, context), num_threads);
  if (status == LK_OK) status = lk_context_num_threads(given(turn, 2, context), threads_out);
  if (status == LK_OK) status = lk_context_set_stream(given(turn, 3, context), nullptr);
  if (status == LK_OK) status = lk_context_set_deferred_checks(given(turn, 4, context), true);
  if (status == LK_OK) status = lk_context_check(given(turn, 5, context));
  if (status == LK_OK) status = lk_context_workspace_bytes(given(turn, 6, context), bytes_out);
  if (status == LK_OK) status = lk_info(info);
  lk_context_destroy(context);
  return status;
}

void context(Trial& t) {
  lk_context_options& o = t.sized(lk_context_options_init);
  o.device = t.device();
  t.may_spoil(o.device.type, o.device.index, o.num_threads);
  t.may_become<const char*>(o.simd_target, {"", "mmx"});
  t.may_become(o.allocate, {[](void*, size_t) -> void* { return nullptr; }});
  t.may_become(o.deallocate, {[](void*, void*) {}});
  t.calls(use_context,
          {null_turn(t, 7), &o, 2, t.returns(t.keep<int32_t>(0)), t.returns(t.keep<size_t>(0)),
           t.keep<const lk_build_info*>(nullptr), LK_CPU});
}

void compare(Trial& t) {
  const Sizes shape = t.shape(0, LK_MAX_RANK);
  const auto side = [&] {
    return values(t, static_cast<lk_dtype>(t.random().below(LK_FLOAT64 + 1)), shape);
  };
  lk_compare_options& o = t.sized(lk_compare_options_init);
  o.equal_nan = t.maybe();
  if (t.maybe()) {
    o.rule = LK_COMPARE_CANN;
  } else if (t.maybe()) {
    o.atol = t.number(1.0);
    o.rtol = t.number(0.1);
  }
  t.may_spoil(o.rule);
  lk_comparison& found = t.sized(lk_comparison_init);
  t.returns(&found.mere);
  t.returns(&found.worst_index.values);
  t.returns(&found.mismatch_count);
  t.calls(lk_compare, {side(), side(), &found, &o});
}

}  // namespace

const std::vector<COperator>& c_operators() {
  static const std::vector<COperator> operators = {
      {"cross_entropy", cross_entropy},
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
      {"check_indices", check_indices},
      {"embedding", embedding},
      {"embedding_backward", embedding_backward},
      {"index_select", along_axis<lk_index_select, false>},
      {"index_select_backward", along_axis_backward<lk_index_select_backward, false>},
      {"gather", along_axis<lk_gather, true>},
      {"gather_backward", along_axis_backward<lk_gather_backward, true>},
      {"index_shape", index_shape},
      {"index", index},
      {"index_backward", index_backward},
      {"masked_select_size", masked_select_size},
      {"masked_select", masked_select},
      {"masked_select_backward", masked_select_backward},
      {"argmax", search<lk_argmax>},
      {"argmin", search<lk_argmin>},
      {"count_nan", search<lk_count_nan>},
      {"max", extreme<lk_max>},
      {"min", extreme<lk_min>},
      {"topk", topk},
      {"topk_backward", topk_backward},
      {"softmax", normalize<lk_softmax>},
      {"log_softmax", normalize<lk_log_softmax>},
      {"logsumexp", normalize<lk_logsumexp, true>},
      {"softmax_backward", normalize_backward<lk_softmax_backward>},
      {"log_softmax_backward", normalize_backward<lk_log_softmax_backward>},
      {"logsumexp_backward", normalize_backward<lk_logsumexp_backward, true>},
      {"sample", sample},
      {"sample_with_logprobs", sample_with_logprobs},
      {"sampling_probs", sampling_probs},
      {"sample_requests", sample_requests},
      {"compare", compare},
      {"sampler", sampler, {"Sampler", "sampler_"}},
      {"context", context, {"Context", "context_", "info"}}};
  return operators;
}

}  // namespace logitkit::test
