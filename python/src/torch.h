// What the extension uses of torch without linking it: the functions of its stable C interface,
// found with dlsym, and a few of its Python objects.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "logitkit/context.h"
#include "module.h"

namespace logitkit::python {

inline constexpr int kNumDTypes = static_cast<int>(DType::kFloat8) + 1;

// It is never destroyed, since Python may have ended first.
struct Torch {
  explicit Torch(nb::handle torch);

  // Whether the type of `object` is exactly Tensor or Parameter.
  bool has_plain_type(nb::handle object) const {
    return object.type().is(tensor) || object.type().is(parameter);
  }
  // Whether a dispatch mode, a torch.func transform or the JIT's tracer must see every operator.
  bool is_intercepting() const;
  bool is_in_forward_mode() const;
  bool is_grad_enabled() const;
  bool is_autocasting() const;
  bool requires_grad(nb::handle plain_tensor) const;
  // Whether the tensor is a lazily negated or conjugated view, which DLPack would misread.
  bool is_lazy(nb::handle plain_tensor, DType dtype) const;

  nb::object tensor, parameter;
  std::array<nb::object, kNumDTypes> dtypes;  // None for kFloat8, which stands for several.

 private:
  nb::object forward_ad_, level_name_, requires_grad_name_;
  nb::object is_grad_enabled_, is_autocasting_, is_neg_, is_conj_, interceptors_[3];
};

// Null until the program has imported torch. Everything below needs that to have happened.
const Torch* loaded_torch();

// A tensor that is held through the stable interface. Only to_python needs the GIL.
class StableTensor {
 public:
  // Both return an empty tensor if this torch is older than 2.14, if the dtype is kFloat8, or if
  // torch fails. The caller then asks torch through Python, which also raises the proper error.
  static StableTensor allocate(const ConstView& layout);
  static StableTensor wrap(const ConstView& memory);

  explicit operator bool() const { return handle_ != nullptr; }
  void* data() const;
  nb::object to_python() const;

 private:
  struct Delete {
    void operator()(void* handle) const;
  };
  std::unique_ptr<void, Delete> handle_;
};

// The number of torch's CPU threads, or 0 if it does not export them.
int torch_thread_count();

// Runs tasks on torch's CPU threads. They spin for a while after each of torch's operators, so
// threads of our own would compete with them. Empty in a forked child, where OpenMP would hang.
ParallelFor torch_parallel_for();

}  // namespace logitkit::python
