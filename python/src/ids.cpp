#include "invocation.h"
#include "logitkit/embedding.h"
#include "logitkit/gather.h"
#include "logitkit/index.h"
#include "logitkit/index_select.h"
#include "logitkit/masked_select.h"

namespace logitkit::python {
namespace {

const Binding kEmbedding("embedding", [](Invocation& call) {
  call.run(embedding, call.input("input"), call.input("weight"), call.output("out"),
           EmbeddingOptions{call.optional<int64_t>("padding_idx")});
});
const Binding kEmbeddingBackward("embedding_backward", [](Invocation& call) {
  call.run(embedding_backward, call.input("input"), call.input("upstream"),
           call.gradient_of_unsaved(), EmbeddingOptions{call.optional<int64_t>("padding_idx")});
});

template <auto kFunction>
void along_dim(Invocation& call) {
  call.run(kFunction, call.input("input"), call.get<int>("dim"), call.input("index"),
           call.output("out"));
}

template <auto kFunction>
void along_dim_backward(Invocation& call) {
  call.run(kFunction, call.get<int>("dim"), call.input("index"), call.input("upstream"),
           call.gradient_of_unsaved());
}

const Binding kAlongDim[] = {{"index_select", along_dim<index_select>},
                             {"index_select_backward", along_dim_backward<index_select_backward>},
                             {"gather", along_dim<gather>},
                             {"gather_backward", along_dim_backward<gather_backward>}};

const Binding kIndex("index", [](Invocation& call) {
  if (call.input("key").dtype == DType::kBool) call.release_gil_at_once();
  call.run(logitkit::index, call.input("input"), call.input("key"), call.output("out"));
});
const Binding kIndexBackward("index_backward", [](Invocation& call) {
  call.run(index_backward, call.input("key"), call.input("upstream"), call.gradient_of_unsaved());
});

const Binding kMaskedSelect("masked_select", [](Invocation& call) {
  call.release_gil_at_once();
  call.run(masked_select, call.input("input"), call.input("mask"), call.output("out"));
});
const Binding kMaskedSelectBackward("masked_select_backward", [](Invocation& call) {
  call.run(masked_select_backward, call.input("mask"), call.input("upstream"),
           call.gradient_of_unsaved());
});

}  // namespace
}  // namespace logitkit::python
