#include "ops/divergence.h"

#include "head.h"
#include "losses.h"
#include "ops/cross_entropy.h"
#include "problems/divergence.h"

namespace logitkit::python {
namespace {

DivergenceOptions read_options(Invocation& call) {
  return {.beta = call.get<double>("beta"),
          .temperature = call.get<double>("temperature"),
          .mask = call.optional_input("mask"),
          .reduction = parse_reduction(call.op(), call.text("reduction")),
          .normalizer = call.number_or_input<double>("normalizer"),
          .vocab_size = call.optional<int64_t>("vocab_size")};
}

template <bool kIsBackward>
void of_logits(Invocation& call) {
  DivergenceRequest request{call.input("student"), call.input("teacher")};
  if constexpr (kIsBackward) {
    request.upstream = call.input("upstream");
    request.grad = call.gradient("student_grad");
    request.stats_in = saved_stats(call);
  } else {
    request.loss = call.output("loss");
    if (call.flag("is_recorded")) request.stats_out = call.output("stats");
  }
  call.run(divergence_call, call.op(), request, read_options(call));
}

ModelHead model_head(Invocation& call, const std::string& side, const LinearHead& head) {
  return {head.input, head.weight, head.options.linear_bias,
          call.get<double>(side + "_logit_scale"), call.optional<double>(side + "_softcap")};
}

template <bool kIsBackward>
void of_heads(Invocation& call) {
  Head student(call, kStudentNames);
  Head teacher(call, kTeacherNames);
  if (kIsBackward || call.flag("is_recorded")) {
    student.add_gradients(call, kIsBackward ? "_needs_grad" : "_grad_is_early");
  }
  LinearDivergenceRequest request{.student = model_head(call, "student", student.operands),
                                  .teacher = model_head(call, "teacher", teacher.operands),
                                  .linear = student.operands.options,
                                  .grads = student.operands.grads,
                                  .teacher_matmul = &teacher.matmul};
  request.linear.linear_bias.reset();
  if constexpr (kIsBackward) {
    request.upstream = call.input("upstream");
  } else {
    request.loss = call.output("loss");
    if (call.flag("entropy")) request.entropy = call.output("entropy");
  }
  call.run(linear_divergence_call, call.op(), request, read_options(call));
}

const Binding kBindings[] = {{"divergence", of_logits<false>},
                             {"divergence_backward", of_logits<true>},
                             {"linear_divergence", of_heads<false>},
                             {"linear_divergence_backward", of_heads<true>}};

const Bindings kConstants([](nb::module_& module) {
  module.attr("divergence_stats") = kDivergenceStats;
});

}  // namespace
}  // namespace logitkit::python
