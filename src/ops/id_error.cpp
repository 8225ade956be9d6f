#include "ops/id_error.h"

#include <cstdint>
#include <limits>

#include "core/dtype.h"
#include "core/text.h"
#include "logitkit/error.h"

namespace logitkit {
namespace {

bool exceeds_int64(const Fault& fault) {
  return fault.site.dtype == DType::kUInt64 && fault.value < 0;
}

// If the id is a small negative number, such as -100, that was cast to unsigned, returns that
// number. Otherwise returns 0.
int64_t value_before_cast(const Fault& fault, int bits) {
  const FaultSite& site = fault.site;
  const uint64_t mask = ~uint64_t{0} >> (64 - bits);
  for (const int64_t padding : {int64_t{-100}, int64_t{-1}, site.ignore_index}) {
    const bool fits = padding < 0 && static_cast<uint64_t>(~padding) <= mask / 2;
    if (fits && (static_cast<uint64_t>(padding) & mask) == static_cast<uint64_t>(fault.value)) {
      return padding;
    }
  }
  return 0;
}

std::string cast_note(const Fault& fault) {
  if (fault.value < 0 && !exceeds_int64(fault)) return "";
  // An id that was cast to uint32 and then widened to 64 bits still has its uint32 value.
  const int own_bits = is_unsigned(fault.site.dtype) ? 8 * dtype_size(fault.site.dtype) : 32;
  for (const int bits : {own_bits, 32}) {
    if (const int64_t padding = value_before_cast(fault, bits); padding != 0) {
      return text(" This is ", padding, " cast to unsigned (uint", bits,
                  "): keep negative ids in a signed type.");
    }
  }
  return "";
}

}  // namespace

// Ids compare by value. No unsigned id equals a negative ignore_index, even if it has the same
// bits.
IdRange id_range(const FaultSite& site, DType dtype) {
  const bool reachable = site.ignore_index >= 0 || !is_unsigned(dtype);
  return {site.bound, site.ignore_index, site.has_ignore_index && reachable};
}

std::vector<int64_t> position_of(const Fault& fault) {
  std::vector<int64_t> position(fault.site.shape.size());
  int64_t index = fault.position;
  for (int axis = fault.site.shape.size() - 1; axis >= 0; --axis) {
    position[axis] = index % fault.site.shape[axis];
    index /= fault.site.shape[axis];
  }
  return position;
}

std::string element_name(std::string_view argument, const std::vector<int64_t>& position) {
  std::string name(argument);
  for (size_t axis = 0; axis < position.size(); ++axis) {
    name += text(axis == 0 ? "[" : ", ", position[axis]);
  }
  return position.empty() ? name : name + "]";
}

void raise_id_error(const Fault& fault, std::string_view range, std::string_view advice) {
  const auto as_unsigned = static_cast<uint64_t>(fault.value);
  const ErrorFacts facts{
      .op = fault.site.op,
      .argument = fault.site.argument,
      .position = position_of(fault),
      .value = exceeds_int64(fault) ? ErrorValue(as_unsigned) : ErrorValue(fault.value),
      .bound = fault.site.bound};
  const std::string id = exceeds_int64(fault) ? text(as_unsigned) : text(fault.value);
  throw IndexError(
      facts, text(element_name(facts.argument, facts.position), " is ", id, ", outside ", range,
                  ".", cast_note(fault), advice.empty() ? "" : " ", advice));
}

std::string ignore_index_advice(const Fault& fault, std::string_view what) {
  const FaultSite& site = fault.site;
  const std::string current = site.has_ignore_index ? text(site.ignore_index) : "not set";
  if (fault.value < 0 && !exceeds_int64(fault)) {
    return text("To skip such ", what, " pass ignore_index=", fault.value, " (it is ", current,
                ").");
  }
  if (!cast_note(fault).empty()) return text("ignore_index is ", current, ".");
  return text("Check that the ", what, " come from the same vocabulary (ignore_index is ", current,
              ").");
}

}  // namespace logitkit
