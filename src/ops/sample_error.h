// The wording of a row that cannot be sampled.
#pragma once

#include <string>

#include "math/sample.h"

namespace logitkit {

const char* operand_name(SampleOperand operand);

// "<element> is <value>, but must be ...".
std::string bad_setting_text(SampleOperand setting, const std::string& element, double value);

// A FaultSite::raise for the logits. A Sampler's step travels as the site's ignore_index.
void raise_bad_row(const Fault& fault);

}  // namespace logitkit
