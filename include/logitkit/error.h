// The exceptions that logitkit throws. After any of them the inputs are unchanged, the outputs are
// unspecified, and the context is ready for the next call.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "logitkit/export.h"

namespace logitkit {

/// The value that was refused: an id, an option, or the text of a dtype, shape or device.
using ErrorValue = std::variant<std::monostate, int64_t, uint64_t, double, std::string>;

/// The facts in an error's message, as fields that a program can read.
struct ErrorFacts {
  std::string op{};
  std::string argument{};
  std::vector<int64_t> position{};  ///< Of the value within the argument; empty for a scalar.
  ErrorValue value{};
  std::optional<int64_t> bound{};  ///< The size that an id had to stay below.
};

/// The base of every logitkit error. `what()` is the operator's name, a colon and the explanation.
class LOGITKIT_API Error : public std::runtime_error {
 public:
  Error(ErrorFacts facts, const std::string& explanation)
      : std::runtime_error(facts.op + ": " + explanation), facts_(std::move(facts)) {}

  const ErrorFacts& facts() const noexcept { return facts_; }

 private:
  ErrorFacts facts_;
};

/// An id outside its range.
class LOGITKIT_API IndexError : public Error {
 public:
  using Error::Error;
};

/// An argument of the wrong dtype.
class LOGITKIT_API TypeError : public Error {
 public:
  using Error::Error;
};

/// A wrong shape, option or device, or logits unfit to sample.
class LOGITKIT_API ValueError : public Error {
 public:
  using Error::Error;
};

/// A failure of the device or its runtime, or a device that this build does not serve.
class LOGITKIT_API DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace logitkit
