#include "ops/vocab_parallel.h"

#include "cross_entropy.h"
#include "lent.h"

namespace logitkit::python {
namespace {

// Without `loss` this is autograd's backward call, and `stats` is read in place of written.
void run(nb::handle logits, nb::handle target, nb::handle weight, nb::handle normalizer,
         const LossOptions& given, nb::handle ranks, nb::handle loss, nb::handle stats,
         nb::handle upstream, nb::handle grad) {
  constexpr const char* kOp = "vocab_parallel_cross_entropy";
  Invocation call(kOp);
  CrossEntropyRequest request{.input = call.input("shard", logits),
                              .target = call.input("target", target),
                              .loss = call.optional_output("loss", loss),
                              .grads = {call.optional_output("grad", grad)},
                              .upstream = call.number_or_input("upstream", upstream),
                              .input_name = "shard"};
  if (request.loss) {
    request.stats_out = call.output("stats", stats);
  } else {
    request.stats_in = call.input("stats", stats);
    call.discard_faults();
  }
  const CrossEntropyOptions options = read_loss_options(call, kOp, given, weight, normalizer);
  const VocabularyShard shard = lent_shard(ranks).value();
  call.run([&](Context& context) { vocab_parallel_call(context, kOp, shard, request, options); });
}

const Bindings kBindings([](nb::module_& module) {
  module.attr("vocab_parallel_stats") = kSliceStats;
  module.def("vocab_parallel_cross_entropy", run, nb::arg("shard"), nb::arg("target"),
             nb::arg("weight").none(), nb::arg("normalizer").none(), nb::arg("options"),
             nb::arg("ranks"), nb::arg("loss").none(), nb::arg("stats"), nb::arg("upstream") = 1.0,
             nb::arg("grad") = nb::none());
});

}  // namespace
}  // namespace logitkit::python
