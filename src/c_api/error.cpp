#include <array>
#include <cstdio>
#include <exception>
#include <new>
#include <string>
#include <variant>

#include "c_api/entry.h"

namespace logitkit::c_api {
namespace {

constexpr lk_error kNoError{.message = "", .op = "", .argument = "", .bound = -1};

// A thread's latest error. `described` points into the other members.
struct LastError {
  lk_error described = kNoError;
  std::string message;
  ErrorFacts facts;
  std::array<char, 64> fixed_message{};  // For when there is no memory for `message`.
};

thread_local LastError last_error;

void describe_value(const ErrorValue& value, lk_error& error) {
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    error.value_kind = LK_INTEGER;
    error.value.integer = *integer;
  } else if (const auto* unsigned_integer = std::get_if<uint64_t>(&value)) {
    error.value_kind = LK_UNSIGNED;
    error.value.unsigned_integer = *unsigned_integer;
  } else if (const auto* number = std::get_if<double>(&value)) {
    error.value_kind = LK_NUMBER;
    error.value.number = *number;
  } else if (const auto* words = std::get_if<std::string>(&value)) {
    error.value_kind = LK_TEXT;
    error.value.text = words->c_str();
  }
}

void record(lk_status status, const Error& error) {
  last_error.message = error.what();
  const ErrorFacts& facts = last_error.facts = error.facts();
  last_error.described = {.status = status,
                          .message = last_error.message.c_str(),
                          .op = facts.op.c_str(),
                          .argument = facts.argument.c_str(),
                          .position = facts.position.data(),
                          .rank = static_cast<int32_t>(facts.position.size()),
                          .bound = facts.bound.value_or(-1)};
  describe_value(facts.value, last_error.described);
}

// Storing the error allocates, so this may throw too.
void record_current(const char* op) {
  try {
    throw;
  } catch (const IndexError& error) {
    record(LK_INDEX_ERROR, error);
  } catch (const TypeError& error) {
    record(LK_TYPE_ERROR, error);
  } catch (const DeviceError& error) {
    record(LK_DEVICE_ERROR, error);
  } catch (const Error& error) {
    record(LK_VALUE_ERROR, error);
  } catch (const std::bad_alloc&) {
    record(LK_OUT_OF_MEMORY, Error({.op = op}, "out of memory."));
  } catch (const std::exception& error) {
    record(LK_SYSTEM_ERROR, Error({.op = op}, error.what()));
  } catch (...) {
    record(LK_SYSTEM_ERROR, Error({.op = op}, "a callback threw an exception."));
  }
}

}  // namespace

lk_status record_exception(const char* op) noexcept {
  try {
    record_current(op);
  } catch (...) {
    auto& message = last_error.fixed_message;
    std::snprintf(message.data(), message.size(), "%s: out of memory.", op);
    last_error.described = {.status = LK_OUT_OF_MEMORY,
                            .message = message.data(),
                            .op = op,
                            .argument = "",
                            .bound = -1};
  }
  return last_error.described.status;
}

}  // namespace logitkit::c_api

const lk_error* lk_last_error(void) { return &logitkit::c_api::last_error.described; }
