#include "c_api/entry.h"
#include "logitkit/check_indices.h"
#include "logitkit/embedding.h"
#include "logitkit/gather.h"
#include "logitkit/index.h"
#include "logitkit/index_select.h"
#include "logitkit/masked_select.h"

using namespace logitkit;
using namespace logitkit::c_api;

namespace {

EmbeddingOptions embedding_options(const Entry& c, const lk_embedding_options* given) {
  return {.padding_idx = optional_value(c.sized("options", given, {}).padding_idx)};
}

}  // namespace

void lk_check_indices_options_init(lk_check_indices_options* options, size_t size) {
  initialize(options, size, {});
}

lk_status lk_check_indices(lk_context* context, const lk_const_view* ids, int64_t size,
                           const lk_check_indices_options* options) {
  return enter("check_indices", [&](const Entry& c) {
    check_indices(c.context(context), c.view("ids", ids), size,
                  {.ignore_index = optional_value(c.sized("options", options, {}).ignore_index)});
  });
}

void lk_embedding_options_init(lk_embedding_options* options, size_t size) {
  initialize(options, size, {});
}

lk_status lk_embedding(lk_context* context, const lk_const_view* input, const lk_const_view* weight,
                       const lk_view* out, const lk_embedding_options* options) {
  return enter("embedding", [&](const Entry& c) {
    embedding(c.context(context), c.view("input", input), c.view("weight", weight),
              c.view("out", out), embedding_options(c, options));
  });
}

lk_status lk_embedding_backward(lk_context* context, const lk_const_view* input,
                                const lk_const_view* upstream, const lk_view* grad,
                                const lk_embedding_options* options) {
  return enter("embedding_backward", [&](const Entry& c) {
    embedding_backward(c.context(context), c.view("input", input), c.view("upstream", upstream),
                       c.view("grad", grad), embedding_options(c, options));
  });
}

lk_status lk_index_select(lk_context* context, const lk_const_view* input, int32_t dim,
                          const lk_const_view* index, const lk_view* out) {
  return enter("index_select", [&](const Entry& c) {
    index_select(c.context(context), c.view("input", input), dim, c.view("index", index),
                 c.view("out", out));
  });
}

lk_status lk_index_select_backward(lk_context* context, int32_t dim, const lk_const_view* index,
                                   const lk_const_view* upstream, const lk_view* grad) {
  return enter("index_select_backward", [&](const Entry& c) {
    index_select_backward(c.context(context), dim, c.view("index", index),
                          c.view("upstream", upstream), c.view("grad", grad));
  });
}

lk_status lk_gather(lk_context* context, const lk_const_view* input, int32_t dim,
                    const lk_const_view* index, const lk_view* out) {
  return enter("gather", [&](const Entry& c) {
    gather(c.context(context), c.view("input", input), dim, c.view("index", index),
           c.view("out", out));
  });
}

lk_status lk_gather_backward(lk_context* context, int32_t dim, const lk_const_view* index,
                             const lk_const_view* upstream, const lk_view* grad) {
  return enter("gather_backward", [&](const Entry& c) {
    gather_backward(c.context(context), dim, c.view("index", index), c.view("upstream", upstream),
                    c.view("grad", grad));
  });
}

lk_status lk_index_shape(lk_context* context, const lk_const_view* input, const lk_const_view* key,
                         lk_dims* shape) {
  return enter("index_shape", [&](const Entry& c) {
    c.required("shape", shape) =
        to_c(index_shape(c.context(context), c.view("input", input), c.view("key", key)));
  });
}

lk_status lk_index(lk_context* context, const lk_const_view* input, const lk_const_view* key,
                   const lk_view* out) {
  return enter("index", [&](const Entry& c) {
    logitkit::index(c.context(context), c.view("input", input), c.view("key", key),
                    c.view("out", out));
  });
}

lk_status lk_index_backward(lk_context* context, const lk_const_view* key,
                            const lk_const_view* upstream, const lk_view* grad) {
  return enter("index_backward", [&](const Entry& c) {
    index_backward(c.context(context), c.view("key", key), c.view("upstream", upstream),
                   c.view("grad", grad));
  });
}

lk_status lk_masked_select_size(lk_context* context, const lk_const_view* input,
                                const lk_const_view* mask, int64_t* count) {
  return enter("masked_select_size", [&](const Entry& c) {
    c.required("count", count) =
        masked_select_size(c.context(context), c.view("input", input), c.view("mask", mask));
  });
}

lk_status lk_masked_select(lk_context* context, const lk_const_view* input,
                           const lk_const_view* mask, const lk_view* out, int64_t* count) {
  return enter("masked_select", [&](const Entry& c) {
    int64_t& written = c.required("count", count);
    written = masked_select(c.context(context), c.view("input", input), c.view("mask", mask),
                            c.view("out", out));
  });
}

lk_status lk_masked_select_backward(lk_context* context, const lk_const_view* mask,
                                    const lk_const_view* upstream, const lk_view* grad) {
  return enter("masked_select_backward", [&](const Entry& c) {
    masked_select_backward(c.context(context), c.view("mask", mask), c.view("upstream", upstream),
                           c.view("grad", grad));
  });
}
