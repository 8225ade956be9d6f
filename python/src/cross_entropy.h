// The arguments that every form of cross-entropy shares.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <optional>
#include <string_view>
#include <tuple>

#include "invocation.h"

namespace logitkit::python {

// The fields of the package's LossOptions.
using LossOptions = std::tuple<std::string_view, std::optional<int>, int64_t, std::string_view,
                               double, double, std::optional<double>, double>;

CrossEntropyOptions read_loss_options(Invocation& call, const char* op, const LossOptions& given,
                                      nb::handle weight, nb::handle normalizer);

}  // namespace logitkit::python
