// One call from C: turns its arguments into C++'s, and any exception into a status.
#pragma once

#include <algorithm>
#include <cstring>
#include <forward_list>
#include <optional>
#include <string>
#include <string_view>

#include "core/text.h"
#include "logitkit/c_api.h"
#include "logitkit/context.h"
#include "logitkit/cross_entropy.h"
#include "logitkit/error.h"
#include "ops/output.h"

struct lk_context {  // NOLINT(readability-identifier-naming)
  logitkit::Context context;
};

namespace logitkit::c_api {

// Call it in a catch block. It records the exception for lk_last_error, and returns its status.
lk_status record_exception(const char* op) noexcept;

// An output that the caller's lk_output_allocator provides.
class AllocatedOutput final : public PendingOutput {
 public:
  AllocatedOutput(const lk_output_allocator& allocator, DType dtype, Device device)
      : allocator_(allocator), dtype_(dtype), device_(device) {}

  View allocate(DType dtype, const Dims& shape, const Dims& strides) override;

 private:
  lk_output_allocator allocator_;
  DType dtype_;
  Device device_;
};

class Entry {
 public:
  explicit Entry(const char* op) : op_(op) {}

  template <class ErrorType = ValueError>
  [[noreturn]] void fail(std::string_view name, const ErrorValue& value,
                         const std::string& why) const {
    throw ErrorType({.op = op_, .argument = std::string(name), .value = value},
                    text(name, " ", why));
  }

  template <class T>
  T& required(const char* name, T* pointer) const {
    if (pointer == nullptr) fail(name, {}, "is null.");
    return *pointer;
  }

  Context& context(lk_context* given) const { return required("context", given).context; }

  ConstView view(const char* name, const lk_const_view* given) const;
  View view(const char* name, const lk_view* given) const;
  std::optional<ConstView> optional_view(const char* name, const lk_const_view* given) const;
  std::optional<View> optional_view(const char* name, const lk_view* given) const;
  std::optional<NumberOrView> optional_number(const char* name, const lk_number* given) const;
  Device device(lk_device given) const;
  DType dtype(const char* name, lk_dtype given) const;

  // Checks the range before the cast: the C++ enum is narrower, so a wrong number could wrap around
  // to a valid one.
  template <class Enum>
  Enum choice(const char* name, int32_t given, Enum last) const {
    if (given < 0 || given > static_cast<int32_t>(last)) {
      fail(name, int64_t{given},
           text("is ", given, ", but must be in [0, ", static_cast<int32_t>(last), "]."));
    }
    return static_cast<Enum>(given);
  }

  // Copies a caller's struct, which starts with its size and may come from another release's
  // header. Fields that it lacks, or all of them if it is null, are taken from `defaults`.
  template <class Struct>
  Struct sized(const char* name, const Struct* given, Struct defaults) const {
    if (given != nullptr) read_sized(name, given, &defaults, sizeof defaults);
    return defaults;
  }

 private:
  template <class CView>
  auto convert(const char* name, const CView& given) const;
  void read_sized(const char* name, const void* given, void* known, size_t known_size) const;

  const char* op_;
  mutable std::forward_list<AllocatedOutput> allocated_;
};

// The body of every function that returns a status. `op` is its name without the prefix.
template <class Body>
lk_status enter(const char* op, const Body& body) noexcept {
  try {
    body(Entry(op));
    return LK_OK;
  } catch (...) {
    return record_exception(op);
  }
}

// The body of every init function. If the caller's header is newer than ours, its extra fields
// become zeros.
template <class Struct>
void initialize(Struct* to, size_t size, Struct defaults) noexcept {
  if (to == nullptr) return;
  defaults.size = size;
  std::memset(to, 0, size);
  std::memcpy(to, &defaults, std::min(size, sizeof defaults));
}

template <class T>
std::optional<T> optional_value(const T* given) {
  return given == nullptr ? std::nullopt : std::optional(*given);
}

inline std::optional<int> optional_dim(int32_t dim) {
  return dim == LK_NO_DIM ? std::nullopt : std::optional(dim);
}

lk_dims to_c(const Dims& dims);

}  // namespace logitkit::c_api
