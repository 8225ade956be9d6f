#pragma once

#include "c_api/entry.h"
#include "logitkit/cross_entropy.h"

namespace logitkit::c_api {

CrossEntropyOptions cross_entropy_options(const Entry& c, const lk_cross_entropy_options* given);

}  // namespace logitkit::c_api
