// Writes values as they appear in messages, whatever the locale.
#pragma once

#include <concepts>
#include <string>
#include <string_view>

#include "logitkit/tensor.h"

namespace logitkit {

void append_text(std::string& out, std::string_view value);
void append_text(std::string& out, double value);       // The shortest that reads back: 0.1, nan.
void append_text(std::string& out, const Dims& shape);  // As Python writes it: (3,), (2, 4).
void append_text(std::string& out, DType dtype);
void append_text(std::string& out, Device device);  // cpu, cuda:1.

template <std::integral Integer>
void append_text(std::string& out, Integer value) {
  out += std::to_string(value);
}

template <class... Parts>
std::string text(const Parts&... parts) {
  std::string out;
  (append_text(out, parts), ...);
  return out;
}

}  // namespace logitkit
