// Searches, softmax and compare.
#include "stress/recipes/recipes.h"

namespace logitkit::test {
namespace {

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

void compare(Trial& t) {
  const Sizes shape = t.shape(0, LK_MAX_RANK);
  const auto side = [&] { return values(t, usable(t.random().below(LK_FLOAT64 + 1)), shape); };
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

std::vector<COperator> row_recipes() {
  return {{"argmax", search<lk_argmax>},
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
          {"compare", compare}};
}

}  // namespace logitkit::test
