#include "core/text.h"

#include <array>
#include <charconv>
#include <cmath>

#include "core/device_types.h"

namespace logitkit {

void append_text(std::string& out, std::string_view value) { out += value; }

void append_text(std::string& out, double value) {
  std::array<char, 32> digits{};
  const double shown = std::isnan(value) ? std::abs(value) : value;
  out.append(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), shown).ptr);
}

void append_text(std::string& out, const Dims& shape) {
  out += '(';
  for (int axis = 0; axis < shape.size(); ++axis) out += text(axis > 0 ? ", " : "", shape[axis]);
  out += shape.size() == 1 ? ",)" : ")";
}

void append_text(std::string& out, DType dtype) { out += dtype_name(dtype); }

void append_text(std::string& out, Device device) {
  out +=
      device.type <= kLastDeviceType ? kDeviceTypes[static_cast<int>(device.type)].name : "unknown";
  if (device.type != DeviceType::kCpu) out += text(":", device.index);
}

}  // namespace logitkit
