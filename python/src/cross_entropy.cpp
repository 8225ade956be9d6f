#include "ops/cross_entropy.h"

#include <algorithm>

#include "callbacks.h"
#include "core/layout.h"
#include "interpreter_exit.h"
#include "losses.h"

namespace logitkit::python {
namespace {

// Below this, computing a row's statistics again costs less than saving and loading them.
constexpr int64_t kFewestClassesWithStats = 32;

// The logits are called input, x or shard.
CrossEntropyRequest read_request(Invocation& call) {
  return {.input = call.input(call.first_name()),
          .target = call.input("target"),
          .input_name = call.first_name(),
          .grad_name = "out"};
}

CrossEntropyOptions read_options(Invocation& call) {
  const std::optional<int> dim = call.optional<int>("dim");
  CrossEntropyOptions options = read_loss_options(call);
  options.dim = dim;
  return options;
}

// The operator refuses a `dim` that is out of range, so any answer will do for one.
bool has_many_classes(const ConstView& logits, std::optional<int> dim) {
  const int rank = std::max(logits.rank(), 1);
  return logits.shape[(dim.value_or(1) % rank + rank) % rank] >= kFewestClassesWithStats;
}

template <bool kIsShard>
void run(Invocation& call, const CrossEntropyRequest& request, const CrossEntropyOptions& options) {
  if constexpr (kIsShard) {
    call.run(vocab_parallel_call, call.op(), shard_of(call.object("ranks")), request, options);
  } else {
    call.run(cross_entropy_call, call.op(), request, options);
  }
}

template <bool kIsShard>
void forward(Invocation& call) {
  CrossEntropyRequest request = read_request(call);
  const CrossEntropyOptions options = read_options(call);
  request.loss = call.output("loss", {.dtype = call.dtype("out_dtype")});
  if (kIsShard || (call.flag("is_recorded") && has_many_classes(request.input, options.dim))) {
    request.stats_out = call.output("stats");
  }
  run<kIsShard>(call, request, options);
}

template <bool kIsShard>
void backward(Invocation& call) {
  CrossEntropyRequest request = read_request(call);
  request.stats_in = saved_stats(call);
  request.upstream = call.input("upstream");
  const std::string logits = call.first_name();
  if (kIsShard || call.flag(logits + "_needs_grad")) {
    request.grads.input = call.gradient(logits + "_grad");
  }
  if (!kIsShard && call.flag("target_needs_grad")) {
    request.grads.target = call.gradient("target_grad");
  }
  run<kIsShard>(call, request, read_options(call));
}

void with_grad(Invocation& call) {
  CrossEntropyRequest request = read_request(call);
  request.upstream = call.number_or_input<double>("upstream").value_or(1.0);
  request.loss = call.output("loss", {.dtype = call.dtype("out_dtype")});
  // The package has checked that `out` may be written.
  const std::optional<ConstView> out = call.optional_input("out");
  request.grads.input =
      out ? View{const_cast<void*>(out->data), out->dtype, out->shape, out->strides, out->device}
          : call.output("grad");
  run<false>(call, request, read_options(call));
}

const Binding kBindings[] = {{"cross_entropy", forward<false>},
                             {"cross_entropy_backward", backward<false>},
                             {"cross_entropy_with_grad", with_grad},
                             {"vocab_parallel_cross_entropy", forward<true>},
                             {"vocab_parallel_cross_entropy_backward", backward<true>}};

const Bindings kConstants([](nb::module_& module) {
  module.attr("cross_entropy_stats") = kCrossEntropyStats;
  module.attr("fewest_classes_with_stats") = kFewestClassesWithStats;
});

}  // namespace

std::optional<ConstView> saved_stats(Invocation& call) {
  // A hook for saved tensors may have changed the strides.
  if (const auto stats = call.optional_input("stats"); stats && !is_contiguous(*stats)) {
    call.replace("stats", call_python(call.object("stats").attr("contiguous")));
  }
  return call.optional_input("stats");
}

CrossEntropyOptions read_loss_options(Invocation& call) {
  return {.weight = call.optional_input("weight"),
          .ignore_index = call.get<int64_t>("ignore_index"),
          .reduction = parse_reduction(call.op(), call.text("reduction")),
          .label_smoothing = call.get<double>("label_smoothing"),
          .logit_scale = call.get<double>("logit_scale"),
          .softcap = call.optional<double>("softcap"),
          .z_loss = call.get<double>("z_loss"),
          .normalizer = call.number_or_input<double>("normalizer")};
}

}  // namespace logitkit::python
