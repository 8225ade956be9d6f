// One call of an operator: it holds the context, checks arguments, and words their errors.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <type_traits>

#include "backend.h"
#include "logitkit/error.h"
#include "logitkit/tensor.h"

namespace logitkit {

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

// The operator's and the arguments' names must never be freed, because a deferred error uses them
// after the call has ended. String literals do.
class Call {
 public:
  Call(Context& context, const char* op);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  const char* op() const { return op_; }
  Runtime& runtime() const { return runtime_; }
  Backend& backend() const { return *runtime_.backend; }
  const Capabilities& capabilities() const { return backend().capabilities; }
  bool is_capturing() const { return capturing_; }

  // Runs a kernel of the context's back end, as in `call.run(&Backend::topk, problem)`. The
  // workspace that the kernel takes is free again afterwards, unless it returns a result, which may
  // lie there.
  template <class Problem, class Result>
  Result run(Kernel<Problem, Result> Backend::*entry, const Problem& problem) const {
    const Kernel<Problem, Result>& kernel = backend().*entry;
    if (kernel.function == nullptr) refuse_kernel(kernel.name);
    std::optional<Workspace::Scope> scope;
    if constexpr (std::is_void_v<Result>) scope.emplace(runtime_.workspace);
    return kernel.function(runtime_, problem);
  }

  // Prepares a view for the caller's matmul or collective, which expects a plain pointer: `offset`
  // is added to `data` on the devices where `data` is an address.
  template <class Void>
  BasicView<Void> for_host_library(const BasicView<Void>& view) const {
    if (!capabilities().buffers_are_addresses) return view;
    return {memory_of(view).address(), view.dtype, view.shape, view.strides, view.device};
  }

  template <class ErrorType = ValueError>
  [[noreturn]] void fail(const char* argument, const ErrorValue& value,
                         const std::string& why) const {
    throw ErrorType({.op = op_, .argument = argument, .value = value}, why);
  }

  // The first check of every tensor: it must be a valid view of memory on the context's device, of
  // a dtype and with strides that the back end takes. Afterwards no arithmetic on its sizes,
  // strides and byte offsets overflows.
  // `also_taken` has a dtype_bit for each dtype that this kernel reads although the others do not.
  void check_view(const char* name, const ConstView& view, uint32_t also_taken = 0) const;
  // The same for a tensor that may also be on the CPU, where the host then reads it.
  void check_view_anywhere(const char* name, const ConstView& view) const;

  void check_float(const char* name, const ConstView& view) const;
  void check_integer(const char* name, const ConstView& view) const;
  void check_dtype(const char* name, const ConstView& view, DType dtype) const;
  void check_shape(const char* name, const ConstView& view, const Dims& shape) const;

  // Calls check_view, check_dtype and check_shape.
  void check_tensor(const char* name, const ConstView& view, DType dtype, const Dims& shape) const;

  // States an output's dtype and shape, and returns the view to write. If `given` is a placeholder
  // (ops/output.h), the output is allocated. Otherwise `given` is checked and returned.
  View output(const char* name, const View& given, DType dtype, const Dims& shape) const;
  // The same for an output with the dtype and shape of `like`. New memory has its order of axes.
  View output_like(const char* name, const View& given, const ConstView& like) const;
  // The same for an output of any float dtype, which is `usual` unless the caller chose another.
  View float_output(const char* name, const View& given, DType usual, const Dims& shape) const;
  // The same for an output of bool, or of uint8 for a framework that has no bool.
  View flag_output(const char* name, const View& given, const Dims& shape) const;

  // Refuses an output whose elements share memory with each other or with any of `others`.
  void check_apart(const char* name, const ConstView& output,
                   std::initializer_list<Named> others) const;
  // The same for each of `outputs`, against `inputs` and the outputs before it.
  void check_all_apart(std::span<const Named> outputs, std::span<const Named> inputs) const;

  // Checks `dim`, and returns it as an axis in [0, rank). A tensor of shape () counts as having one
  // axis.
  int check_axis(const char* name, const ConstView& view, int64_t dim) const;

  // Defers this call's faults if waiting for them would stall the device. Backward calls do so.
  void never_wait() { deferred_ = deferred_ || capabilities().is_asynchronous; }

  // Returns the sink through which a kernel reports bad values of `view`. The caller sets
  // `site.raise` and the fields that it reads. The operator and the argument's name, shape and
  // dtype are filled in here.
  FaultSink fault_sink(const char* name, const ConstView& view, FaultSite site);

  // Ends a call that made a sink. Unless checks are deferred, it waits and throws the first fault.
  void finish();

  // Waits for the stream. If the block holds a fault, clears it and throws its error.
  void raise_fault(FaultBlockIndex index);

 private:
  // Marks the context as busy. It is a member so that the mark is removed even if the rest of
  // Call's constructor throws.
  class Claim {
   public:
    Claim(Runtime& runtime, const char* op);
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;
    ~Claim();

   private:
    Runtime& runtime_;
  };

  bool addresses_in(const ConstView& view) const {
    return capabilities().buffers_are_addresses || view.device != runtime_.device;
  }
  [[noreturn]] void refuse_kernel(const char* kernel) const;

  const char* op_;
  Runtime& runtime_;
  Claim claim_;
  Workspace::Scope scope_;
  bool capturing_;
  bool deferred_;
  bool unread_sink_ = false;
};

}  // namespace logitkit
