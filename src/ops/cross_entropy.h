// The internal form of cross-entropy, for the operators and bindings that build on it.
#pragma once

#include <optional>
#include <string_view>

#include "logitkit/cross_entropy.h"
#include "ops/call.h"
#include "problems/cross_entropy.h"

namespace logitkit {

// Every form of the operator is this request with some parts left out.
struct CrossEntropyRequest {
  ConstView input;
  ConstView target;
  std::optional<View> loss{};
  std::optional<View> stats_out{};
  std::optional<ConstView> stats_in{};
  CrossEntropyGrads grads{};
  NumberOrView upstream = 1.0;
  // The names that the public function gives these arguments, for messages.
  const char* input_name = "input";
  const char* grad_name = "grad";
  // Set if `input` holds only one rank's slice of the classes.
  const VocabularySlice* slice = nullptr;
  // The ids' name in the error for a bad id, and the function that words it. Null selects the
  // wording for class labels.
  const char* target_name = "target";
  void (*raise_bad_id)(const Fault&) = nullptr;
};

// Checks the range of a logit scale, a softcap or a temperature.
void check_factor(const Call& call, const char* name, double value);
// Requires a value in [0, 1].
void check_share(const Call& call, const char* name, double value);
// Returns 0 for no cap, which is also what an infinite one means.
double checked_softcap(const Call& call, const char* name, std::optional<double> softcap);
// Changes a checked scale and cap so that they also divide the logits by the temperature.
void fold_temperature(const Call& call, double temperature, double& logit_scale, double& softcap);

void check_reduction(const Call& call, Reduction reduction, bool has_normalizer);
NumberSource normalizer_source(const Call& call, const NumberOrView& normalizer);

std::optional<ConstView> tensor_in(const NumberOrView& number);

// Checks a number or a tensor, and says where kernels read it. As in PyTorch, a CPU tensor of one
// element is allowed in a call on any device.
NumberSource number_source(const Call& call, const char* name, const NumberOrView& number);

// The strides that broadcast `upstream` to the loss's shape. They are empty if it is one number.
Dims upstream_strides(const Call& call, const NumberOrView& upstream, const Dims& loss_shape);

Reduction parse_reduction(const char* op, std::string_view name);

// Checks the request, replaces its placeholders with new memory, and returns the kernel's problem.
CrossEntropyProblem plan_cross_entropy(Call& call, CrossEntropyRequest& request,
                                       const CrossEntropyOptions& options);

// Checks, runs and finishes a request. One without a loss is a backward call.
void cross_entropy_call(Context& context, const char* op, CrossEntropyRequest request,
                        const CrossEntropyOptions& options);

}  // namespace logitkit
