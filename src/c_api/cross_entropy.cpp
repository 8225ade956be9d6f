#include "c_api/cross_entropy.h"

using namespace logitkit;
using namespace logitkit::c_api;

static_assert(LK_CROSS_ENTROPY_STATS == kCrossEntropyStats);

namespace {

lk_cross_entropy_options defaults() {
  const CrossEntropyOptions options;
  return {.dim = LK_NO_DIM,
          .reduction = static_cast<lk_reduction>(options.reduction),
          .ignore_index = options.ignore_index,
          .label_smoothing = options.label_smoothing,
          .logit_scale = options.logit_scale,
          .z_loss = options.z_loss};
}

}  // namespace

CrossEntropyOptions c_api::cross_entropy_options(const Entry& c,
                                                 const lk_cross_entropy_options* given) {
  const lk_cross_entropy_options o = c.sized("options", given, defaults());
  return {.weight = c.optional_view("weight", o.weight),
          .dim = optional_dim(o.dim),
          .ignore_index = o.ignore_index,
          .reduction = c.choice("reduction", o.reduction, Reduction::kSum),
          .label_smoothing = o.label_smoothing,
          .logit_scale = o.logit_scale,
          .softcap = optional_value(o.softcap),
          .z_loss = o.z_loss,
          .normalizer = c.optional_number("normalizer", o.normalizer)};
}

void lk_cross_entropy_options_init(lk_cross_entropy_options* options, size_t size) {
  initialize(options, size, defaults());
}

lk_status lk_cross_entropy(lk_context* context, const lk_const_view* input,
                           const lk_const_view* target, const lk_view* loss,
                           const lk_cross_entropy_options* options) {
  return enter("cross_entropy", [&](const Entry& c) {
    cross_entropy(c.context(context), c.view("input", input), c.view("target", target),
                  c.view("loss", loss), cross_entropy_options(c, options));
  });
}

lk_status lk_cross_entropy_with_grad(lk_context* context, const lk_const_view* input,
                                     const lk_const_view* target, const lk_view* loss,
                                     const lk_view* grad, const lk_cross_entropy_options* options,
                                     const lk_number* upstream) {
  return enter("cross_entropy_with_grad", [&](const Entry& c) {
    cross_entropy_with_grad(c.context(context), c.view("input", input), c.view("target", target),
                            c.view("loss", loss), c.view("grad", grad),
                            cross_entropy_options(c, options),
                            c.optional_number("upstream", upstream).value_or(1.0));
  });
}

lk_status lk_cross_entropy_forward(lk_context* context, const lk_const_view* input,
                                   const lk_const_view* target, const lk_view* loss,
                                   const lk_view* stats, const lk_cross_entropy_options* options) {
  return enter("cross_entropy_forward", [&](const Entry& c) {
    cross_entropy_forward(c.context(context), c.view("input", input), c.view("target", target),
                          c.view("loss", loss), c.view("stats", stats),
                          cross_entropy_options(c, options));
  });
}

lk_status lk_cross_entropy_backward(lk_context* context, const lk_const_view* input,
                                    const lk_const_view* target, const lk_const_view* stats,
                                    const lk_number* upstream, const lk_view* input_grad,
                                    const lk_view* target_grad,
                                    const lk_cross_entropy_options* options) {
  return enter("cross_entropy_backward", [&](const Entry& c) {
    cross_entropy_backward(
        c.context(context), c.view("input", input), c.view("target", target),
        c.optional_view("stats", stats), c.optional_number("upstream", upstream).value_or(1.0),
        {c.optional_view("input_grad", input_grad), c.optional_view("target_grad", target_grad)},
        cross_entropy_options(c, options));
  });
}

lk_status lk_cross_entropy_loss(lk_context* context, const lk_const_view* x,
                                const lk_const_view* target, const lk_view* loss,
                                const char* reduction, int64_t ignore_index) {
  return enter("cross_entropy_loss", [&](const Entry& c) {
    cross_entropy_loss(c.context(context), c.view("x", x), c.view("target", target),
                       c.view("loss", loss), &c.required("reduction", reduction), ignore_index);
  });
}
