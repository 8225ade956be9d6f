#include "cross_entropy.h"

#include "ops/cross_entropy.h"

namespace logitkit::python {
namespace {

// Without `loss` this is autograd's backward call, and `stats` is read in place of written.
void run(nb::handle input, nb::handle target, nb::handle weight, nb::handle normalizer,
         const LossOptions& given, nb::handle loss, nb::handle stats, nb::handle upstream,
         nb::handle grad, nb::handle target_grad) {
  const std::string_view name = std::get<0>(given);
  const char* op = lasting_name(name);
  const char* input_name = name == "cross_entropy_loss" ? "x" : "input";
  Invocation call(op);
  CrossEntropyRequest request{.input = call.input(input_name, input),
                              .target = call.input("target", target),
                              .loss = call.optional_output("loss", loss),
                              .grads = {call.optional_output("out", grad),
                                        call.optional_output("target_grad", target_grad)},
                              .upstream = call.number_or_input("upstream", upstream),
                              .input_name = input_name,
                              .grad_name = "out"};
  if (request.loss) {
    request.stats_out = call.optional_output("stats", stats);
  } else {
    request.stats_in = call.optional_input("stats", stats);
    call.discard_faults();
  }
  const CrossEntropyOptions options = read_loss_options(call, op, given, weight, normalizer);
  call.run([&](Context& context) { cross_entropy_call(context, op, request, options); });
}

const Bindings kBindings([](nb::module_& module) {
  module.attr("cross_entropy_stats") = kCrossEntropyStats;
  module.def("cross_entropy", run, nb::arg("input"), nb::arg("target"), nb::arg("weight").none(),
             nb::arg("normalizer").none(), nb::arg("options"), nb::arg("loss").none(),
             nb::arg("stats") = nb::none(), nb::arg("upstream") = 1.0, nb::arg("grad") = nb::none(),
             nb::arg("target_grad") = nb::none());
});

}  // namespace

CrossEntropyOptions read_loss_options(Invocation& call, const char* op, const LossOptions& given,
                                      nb::handle weight, nb::handle normalizer) {
  const auto& [name, dim, ignore_index, reduction, smoothing, scale, softcap, z_loss] = given;
  CrossEntropyOptions options{.weight = call.optional_input("weight", weight),
                              .dim = dim,
                              .ignore_index = ignore_index,
                              .reduction = parse_reduction(op, reduction),
                              .label_smoothing = smoothing,
                              .logit_scale = scale,
                              .softcap = softcap,
                              .z_loss = z_loss};
  if (!normalizer.is_none()) options.normalizer = call.number_or_input("normalizer", normalizer);
  return options;
}

}  // namespace logitkit::python
