// Lookups by ids and by masks.
#include "stress/recipes/recipes.h"

namespace logitkit::test {
namespace {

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

}  // namespace

std::vector<COperator> id_recipes() {
  return {{"check_indices", check_indices},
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
          {"masked_select_backward", masked_select_backward}};
}

}  // namespace logitkit::test
