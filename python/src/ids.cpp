#include "ops/ids.h"

#include <nanobind/stl/optional.h>

#include "interpreter_exit.h"
#include "invocation.h"
#include "logitkit/embedding.h"
#include "logitkit/gather.h"
#include "logitkit/index.h"
#include "logitkit/index_select.h"
#include "logitkit/masked_select.h"

namespace logitkit::python {
namespace {

// Runs `operation(context, make_out)`, and returns the output that `empty(table, shape)` made.
template <class Operation>
nb::object with_output(Invocation& call, nb::handle empty, nb::handle table,
                       const Operation& operation) {
  nb::object out;
  const auto make_out = [&](const Dims& shape) {
    const PythonCallback python;
    nb::list sizes;
    for (const int64_t size : shape) sizes.append(size);
    out = python.call(empty, table, sizes);
    return call.output("out", out);
  };
  call.run([&](Context& context) { operation(context, std::cref(make_out)); });
  return out;
}

// Every forward function takes the same arguments. `option` is padding_idx, dim, or unused.
using Option = std::optional<int64_t>;

nb::object run_embedding(nb::handle table, nb::handle ids, Option option, nb::handle empty) {
  Invocation call("embedding");
  const ConstView weight = call.input("weight", table);
  const ConstView input = call.input("input", ids);
  return with_output(call, empty, table, [&](Context& context, const MakeOutput& make_out) {
    embedding_call(context, input, weight, make_out, {option});
  });
}

template <auto kOperator>
auto along_dim(const char* op) {
  return [op](nb::handle table, nb::handle ids, int dim, nb::handle empty) {
    Invocation call(op);
    const ConstView input = call.input("input", table);
    const ConstView index = call.input("index", ids);
    return with_output(call, empty, table, [&](Context& context, const MakeOutput& make_out) {
      kOperator(context, input, dim, index, make_out);
    });
  };
}

template <auto kOperator>
auto by_key(const char* op, const char* key_name) {
  return [op, key_name](nb::handle table, nb::handle ids, nb::handle /*option*/, nb::handle empty) {
    Invocation call(op);
    const ConstView input = call.input("input", table);
    const ConstView key = call.input(key_name, ids);
    return with_output(call, empty, table, [&](Context& context, const MakeOutput& make_out) {
      kOperator(context, input, key, make_out);
    });
  };
}

struct Gradients {
  ConstView ids;
  Option option;
  ConstView upstream;
  View grad;

  int dim() const { return static_cast<int>(option.value_or(0)); }
};

// These serve autograd.
void define_backward(nb::module_& module, const char* op, void (*run)(Context&, const Gradients&)) {
  const auto backward = [op, run](nb::handle grad, nb::handle ids, Option option,
                                  nb::handle upstream) {
    Invocation call(op);
    const Gradients gradients{call.input("ids", ids), option, call.input("upstream", upstream),
                              call.output("grad", grad)};
    call.discard_faults();
    call.run([&](Context& context) { run(context, gradients); });
  };
  module.def(op, backward, nb::arg("grad"), nb::arg("ids"), nb::arg("option").none(),
             nb::arg("upstream"));
}

const Bindings kBindings([](nb::module_& module) {
  const auto define = [&](const char* op, auto run) {
    module.def(op, run, nb::arg("table"), nb::arg("ids"), nb::arg("option").none(),
               nb::arg("empty"));
  };
  define("embedding", run_embedding);
  define("index_select", along_dim<index_select_call>("index_select"));
  define("gather", along_dim<gather_call>("gather"));
  define("index", by_key<index_call>("index", "key"));
  define("masked_select", by_key<masked_select_call>("masked_select", "mask"));

  define_backward(module, "embedding_backward", [](Context& context, const Gradients& g) {
    embedding_backward(context, g.ids, g.upstream, g.grad, {g.option});
  });
  define_backward(module, "index_select_backward", [](Context& context, const Gradients& g) {
    index_select_backward(context, g.dim(), g.ids, g.upstream, g.grad);
  });
  define_backward(module, "gather_backward", [](Context& context, const Gradients& g) {
    gather_backward(context, g.dim(), g.ids, g.upstream, g.grad);
  });
  define_backward(module, "index_backward", [](Context& context, const Gradients& g) {
    index_backward(context, g.ids, g.upstream, g.grad);
  });
  define_backward(module, "masked_select_backward", [](Context& context, const Gradients& g) {
    masked_select_backward(context, g.ids, g.upstream, g.grad);
  });
});

}  // namespace
}  // namespace logitkit::python
