// The wording of an id that is out of range, shared by every operator that reads ids.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/fault_sites.h"
#include "problems/operands.h"

namespace logitkit {

// The range that kernels test ids of `dtype` against, from the site's bound and ignore_index.
IdRange id_range(const FaultSite& site, DType dtype);

// The index of the faulty element on each axis of the argument.
std::vector<int64_t> position_of(const Fault& fault);

// "target[3, 17]", or the bare name for a tensor of shape ().
std::string element_name(std::string_view argument, const std::vector<int64_t>& position);

// Throws IndexError: "<element> is <id>, outside <range>.", then a note if the id is a negative
// one cast to unsigned, then `advice`.
[[noreturn]] void raise_id_error(const Fault& fault, std::string_view range,
                                 std::string_view advice);

// Says what ignore_index is, and how to skip the id if it looks like padding.
std::string ignore_index_advice(const Fault& fault, std::string_view what);

}  // namespace logitkit
