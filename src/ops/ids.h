// The operators that select by ids or masks, for bindings: each asks for its output once the
// arguments are checked and the shape is known, so that a mask is counted only once.
#pragma once

#include <cstdint>

#include "logitkit/context.h"
#include "logitkit/embedding.h"
#include "ops/lookup.h"

namespace logitkit {

void embedding_call(Context& context, const ConstView& input, const ConstView& weight,
                    const MakeOutput& make_out, const EmbeddingOptions& options);

void index_select_call(Context& context, const ConstView& input, int dim, const ConstView& index,
                       const MakeOutput& make_out);

void gather_call(Context& context, const ConstView& input, int dim, const ConstView& index,
                 const MakeOutput& make_out);

void index_call(Context& context, const ConstView& input, const ConstView& key,
                const MakeOutput& make_out);

int64_t masked_select_call(Context& context, const ConstView& input, const ConstView& mask,
                           const MakeOutput& make_out);

}  // namespace logitkit
