// One call of an operator: it holds the context, checks arguments, and words their errors.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>

#include "core/fault.h"
#include "core/runtime.h"
#include "logitkit/error.h"
#include "logitkit/tensor.h"

namespace logitkit {

// CUDA entry points are named only under `if constexpr (kBuiltWithCuda)`, so a build without them
// needs no placeholders.
inline constexpr bool kBuiltWithCuda = LOGITKIT_WITH_CUDA != 0;

// An argument with the name that messages give it. It may be absent.
struct Named {
  Named(const char* argument, const ConstView& tensor) : name(argument), view(tensor) {}
  template <class Void>
  Named(const char* argument, const std::optional<BasicView<Void>>& tensor) : name(argument) {
    if (tensor) view = *tensor;
  }

  const char* name;
  std::optional<ConstView> view;
};

// Names given to a Call are string literals: a deferred error uses them later.
class Call {
 public:
  Call(Context& context, const char* op);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  const char* op() const { return op_; }
  Runtime& runtime() const { return runtime_; }
  bool on_cuda() const { return runtime_.device.type == DeviceType::kCuda; }
  bool is_capturing() const { return capturing_; }

  template <class ErrorType = ValueError>
  [[noreturn]] void fail(const char* argument, const ErrorValue& value,
                         const std::string& why) const {
    throw ErrorType({.op = op_, .argument = argument, .value = value}, why);
  }

  // The first check of every tensor: a sound view of memory on the context's device. Afterwards no
  // arithmetic on its sizes, strides and byte offsets overflows.
  void check_view(const char* name, const ConstView& view) const;
  // The same for a tensor that may be on another device than the context.
  void check_view_anywhere(const char* name, const ConstView& view) const;

  void check_float(const char* name, const ConstView& view) const;
  void check_integer(const char* name, const ConstView& view) const;
  void check_dtype(const char* name, const ConstView& view, DType dtype) const;
  void check_shape(const char* name, const ConstView& view, const Dims& shape) const;

  // Refuses an output whose elements share memory with each other or with any of `others`.
  void check_apart(const char* name, const ConstView& output,
                   std::initializer_list<Named> others) const;

  // `dim` as an axis of `view`, from 0. A tensor of shape () counts as having one axis.
  int check_axis(const char* name, const ConstView& view, int64_t dim) const;

  // For backward calls: on a GPU their faults wait for Context::check.
  void never_wait() { deferred_ = deferred_ || on_cuda(); }

  // Where a kernel reports faults in `view`. This fills in what `site` says of the argument.
  FaultSink fault_sink(const char* name, const ConstView& view, FaultSite site);

  // Ends a call that made a sink: unless checks are deferred, waits and throws its first fault.
  void finish();

  // Waits, then throws and clears the fault in `block`, if it holds one.
  void raise_fault(FaultBlock* block);

 private:
  // Marks the context busy, also while the rest of the Call is being constructed.
  class Claim {
   public:
    Claim(Runtime& runtime, const char* op);
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim();

   private:
    Runtime& runtime_;
  };

  const char* op_;
  Runtime& runtime_;
  Claim claim_;
  Workspace::Scope scope_;
  bool capturing_;
  bool deferred_;
  bool unread_sink_ = false;
};

}  // namespace logitkit
