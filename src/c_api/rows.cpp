#include "c_api/entry.h"
#include "logitkit/argmax.h"
#include "logitkit/softmax.h"
#include "logitkit/topk.h"

using namespace logitkit;
using namespace logitkit::c_api;

lk_status lk_argmax(lk_context* context, const lk_const_view* input, const lk_view* indices,
                    int32_t dim) {
  return enter("argmax", [&](const Entry& c) {
    argmax(c.context(context), c.view("input", input), c.view("indices", indices),
           optional_dim(dim));
  });
}

lk_status lk_argmin(lk_context* context, const lk_const_view* input, const lk_view* indices,
                    int32_t dim) {
  return enter("argmin", [&](const Entry& c) {
    argmin(c.context(context), c.view("input", input), c.view("indices", indices),
           optional_dim(dim));
  });
}

lk_status lk_count_nan(lk_context* context, const lk_const_view* input, const lk_view* counts,
                       int32_t dim) {
  return enter("count_nan", [&](const Entry& c) {
    count_nan(c.context(context), c.view("input", input), c.view("counts", counts),
              optional_dim(dim));
  });
}

lk_status lk_max(lk_context* context, const lk_const_view* input, const lk_view* values,
                 const lk_view* indices, int32_t dim) {
  return enter("max", [&](const Entry& c) {
    max(c.context(context), c.view("input", input), c.view("values", values),
        c.view("indices", indices), dim);
  });
}

lk_status lk_min(lk_context* context, const lk_const_view* input, const lk_view* values,
                 const lk_view* indices, int32_t dim) {
  return enter("min", [&](const Entry& c) {
    min(c.context(context), c.view("input", input), c.view("values", values),
        c.view("indices", indices), dim);
  });
}

lk_status lk_topk(lk_context* context, const lk_const_view* input, int64_t k, const lk_view* values,
                  const lk_view* indices, int32_t dim) {
  return enter("topk", [&](const Entry& c) {
    topk(c.context(context), c.view("input", input), k, c.view("values", values),
         c.view("indices", indices), dim);
  });
}

lk_status lk_topk_backward(lk_context* context, const lk_const_view* indices,
                           const lk_const_view* upstream, const lk_view* grad, int32_t dim) {
  return enter("topk_backward", [&](const Entry& c) {
    topk_backward(c.context(context), c.view("indices", indices), c.view("upstream", upstream),
                  c.view("grad", grad), dim);
  });
}

lk_status lk_softmax(lk_context* context, const lk_const_view* input, const lk_view* out,
                     int32_t dim) {
  return enter("softmax", [&](const Entry& c) {
    softmax(c.context(context), c.view("input", input), c.view("out", out), dim);
  });
}

lk_status lk_softmax_backward(lk_context* context, const lk_const_view* input,
                              const lk_const_view* upstream, const lk_view* grad, int32_t dim) {
  return enter("softmax_backward", [&](const Entry& c) {
    softmax_backward(c.context(context), c.view("input", input), c.view("upstream", upstream),
                     c.view("grad", grad), dim);
  });
}

lk_status lk_log_softmax(lk_context* context, const lk_const_view* input, const lk_view* out,
                         int32_t dim) {
  return enter("log_softmax", [&](const Entry& c) {
    log_softmax(c.context(context), c.view("input", input), c.view("out", out), dim);
  });
}

lk_status lk_log_softmax_backward(lk_context* context, const lk_const_view* input,
                                  const lk_const_view* upstream, const lk_view* grad, int32_t dim) {
  return enter("log_softmax_backward", [&](const Entry& c) {
    log_softmax_backward(c.context(context), c.view("input", input), c.view("upstream", upstream),
                         c.view("grad", grad), dim);
  });
}

lk_status lk_logsumexp(lk_context* context, const lk_const_view* input, const lk_view* out,
                       int32_t dim) {
  return enter("logsumexp", [&](const Entry& c) {
    logsumexp(c.context(context), c.view("input", input), c.view("out", out), dim);
  });
}

lk_status lk_logsumexp_backward(lk_context* context, const lk_const_view* input,
                                const lk_const_view* upstream, const lk_view* grad, int32_t dim) {
  return enter("logsumexp_backward", [&](const Entry& c) {
    logsumexp_backward(c.context(context), c.view("input", input), c.view("upstream", upstream),
                       c.view("grad", grad), dim);
  });
}
