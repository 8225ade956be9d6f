// The arguments that token_logprobs and its fused form share.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>

#include <optional>
#include <tuple>

#include "invocation.h"
#include "logitkit/token_logprobs.h"

namespace logitkit::python {

// The fields of the package's LogprobsOptions.
using LogprobsOptions = std::tuple<double, double, std::optional<double>, int64_t>;

inline TokenLogprobsOptions read_options(const LogprobsOptions& given) {
  const auto& [temperature, logit_scale, softcap, ignore_index] = given;
  return {temperature, logit_scale, softcap, ignore_index};
}

inline TokenLogprobs read_results(Invocation& call, nb::handle logprobs, nb::handle entropy) {
  return {call.output("logprobs", logprobs), call.optional_output("entropy", entropy)};
}

// None stands for a result that the loss did not use.
inline TokenLogprobsUpstream read_upstream(Invocation& call, nb::handle logprobs,
                                           nb::handle entropy) {
  TokenLogprobsUpstream upstream{0.0};
  if (!logprobs.is_none()) upstream.logprobs = call.input("upstream", logprobs);
  if (!entropy.is_none()) upstream.entropy = call.input("upstream", entropy);
  call.discard_faults();
  return upstream;
}

}  // namespace logitkit::python
