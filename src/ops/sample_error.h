// The wording of a row that cannot be sampled.
#pragma once

#include <string>

#include "core/fault_sites.h"
#include "rules/sample.h"

namespace logitkit {

const char* operand_name(SampleOperand operand);

// "<element> is <value>, but must be ...".
std::string bad_setting_text(SampleOperand setting, const std::string& element, double value);

// The FaultSite::raise of the logits.
void raise_bad_row(const Fault& fault);
// The same for a row of verify_draft.
void raise_bad_place(const Fault& fault);

}  // namespace logitkit
