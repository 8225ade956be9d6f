#include "logitkit/divergence.h"

#include "c_api/linear.h"

using namespace logitkit;
using namespace logitkit::c_api;

namespace {

lk_divergence_options default_options() {
  const DivergenceOptions options;
  return {.beta = options.beta,
          .temperature = options.temperature,
          .reduction = static_cast<lk_reduction>(options.reduction)};
}

lk_model_head default_head() { return {.logit_scale = ModelHead{}.logit_scale}; }

DivergenceOptions divergence_options(const Entry& c, const lk_divergence_options* given) {
  const lk_divergence_options o = c.sized("options", given, default_options());
  return {.beta = o.beta,
          .temperature = o.temperature,
          .mask = c.optional_view("mask", o.mask),
          .reduction = c.choice("reduction", o.reduction, Reduction::kSum),
          .normalizer = c.optional_number("normalizer", o.normalizer),
          .vocab_size = optional_value(o.vocab_size)};
}

ModelHead model_head(const Entry& c, const char* name, const lk_model_head* given) {
  const lk_model_head head = c.sized(name, &c.required(name, given), default_head());
  return {.hidden = c.view(text(name, "_hidden").c_str(), head.hidden),
          .weight = c.view(text(name, "_weight").c_str(), head.weight),
          .bias = c.optional_view(text(name, "_bias").c_str(), head.bias),
          .logit_scale = head.logit_scale,
          .softcap = optional_value(head.softcap)};
}

}  // namespace

void lk_divergence_options_init(lk_divergence_options* options, size_t size) {
  initialize(options, size, default_options());
}

void lk_model_head_init(lk_model_head* head, size_t size) {
  initialize(head, size, default_head());
}

lk_status lk_divergence(lk_context* context, const lk_const_view* student,
                        const lk_const_view* teacher, const lk_view* loss,
                        const lk_divergence_options* options) {
  return enter("divergence", [&](const Entry& c) {
    divergence(c.context(context), c.view("student", student), c.view("teacher", teacher),
               c.view("loss", loss), divergence_options(c, options));
  });
}

lk_status lk_divergence_with_grad(lk_context* context, const lk_const_view* student,
                                  const lk_const_view* teacher, const lk_view* loss,
                                  const lk_view* grad, const lk_divergence_options* options,
                                  const lk_number* upstream) {
  return enter("divergence_with_grad", [&](const Entry& c) {
    divergence_with_grad(c.context(context), c.view("student", student), c.view("teacher", teacher),
                         c.view("loss", loss), c.view("grad", grad), divergence_options(c, options),
                         c.optional_number("upstream", upstream).value_or(1.0));
  });
}

lk_status lk_linear_divergence(lk_context* context, const lk_model_head* student,
                               const lk_model_head* teacher, const lk_view* loss,
                               const lk_divergence_options* options,
                               const lk_linear_options* linear, const lk_view* entropy) {
  return enter("linear_divergence", [&](const Entry& c) {
    linear_divergence(c.context(context), model_head(c, "student", student),
                      model_head(c, "teacher", teacher), c.view("loss", loss),
                      divergence_options(c, options), Linear(c, linear).options(),
                      c.optional_view("entropy", entropy));
  });
}

lk_status lk_linear_divergence_with_grad(lk_context* context, const lk_model_head* student,
                                         const lk_model_head* teacher, const lk_view* loss,
                                         const lk_linear_grads* grads,
                                         const lk_divergence_options* options,
                                         const lk_linear_options* linear, const lk_number* upstream,
                                         const lk_view* entropy) {
  return enter("linear_divergence_with_grad", [&](const Entry& c) {
    linear_divergence_with_grad(
        c.context(context), model_head(c, "student", student), model_head(c, "teacher", teacher),
        c.view("loss", loss), linear_grads(c, grads), divergence_options(c, options),
        Linear(c, linear).options(), c.optional_number("upstream", upstream).value_or(1.0),
        c.optional_view("entropy", entropy));
  });
}
