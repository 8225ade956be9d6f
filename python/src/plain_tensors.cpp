// Tells plain torch tensors from those that need the package's checks or torch's dispatcher. Every
// call asks, and in Python the questions would cost as much as a small kernel.
#include <algorithm>
#include <cstdint>

#include "arrays.h"
#include "interpreter_exit.h"
#include "module.h"

namespace logitkit::python {
namespace {

// In the order of the package's constants.
enum Way : uint8_t { kDispatcher, kDirect, kDirectWithAutograd };

// What is asked of torch. Never destroyed, since Python may have ended first.
struct Torch {
  nb::object torch = nb::module_::import_("torch");
  nb::object tensor = torch.attr("Tensor");
  nb::object parameter = torch.attr("nn").attr("Parameter");
  nb::object forward_ad = nb::module_::import_("torch.autograd.forward_ad");
  nb::object is_grad_enabled = torch.attr("is_grad_enabled");
  nb::object interceptions[3] = {torch.attr("_C").attr("_len_torch_dispatch_stack"),
                                 torch.attr("_C").attr("_are_functorch_transforms_active"),
                                 torch.attr("_C").attr("_is_tracing")};
  nb::object is_neg = tensor.attr("is_neg");
  nb::object is_conj = tensor.attr("is_conj");
  nb::object requires_grad = nb::steal(PyUnicode_InternFromString("requires_grad"));
  nb::object current_level = nb::steal(PyUnicode_InternFromString("_current_level"));

  bool is_plain_type(nb::handle object) const {
    return object.type().is(tensor) || object.type().is(parameter);
  }
};

const Torch& torch() {
  // Not a guarded static: importing can release the lock that another thread's guard would hold.
  static const Torch* found = nullptr;
  if (found == nullptr) found = new Torch;
  return *found;
}

bool is_true(const nb::object& answer) { return PyObject_IsTrue(answer.ptr()) == 1; }

bool is_readable(nb::handle tensor) {
  protect_thread_at_exit();  // Every call on tensors begins here.
  const Torch& known = torch();
  if (!known.is_plain_type(tensor)) return false;
  const std::optional<TensorMemory> memory = find_memory(tensor);
  return memory && memory->is_aligned &&
         nb::cast<int>(nb::getattr(known.forward_ad, known.current_level)) < 0;
}

int way_of(const nb::tuple& arguments) {
  const Torch& known = torch();
  if (std::any_of(std::begin(known.interceptions), std::end(known.interceptions),
                  [](const nb::object& is_on) { return is_true(is_on()); })) {
    return kDispatcher;
  }
  bool requires_grad = false;
  for (const nb::handle argument : arguments) {
    if (!known.is_plain_type(argument)) {
      auto* const tensor_type = reinterpret_cast<PyTypeObject*>(known.tensor.ptr());
      if (PyObject_TypeCheck(argument.ptr(), tensor_type) != 0) return kDispatcher;
      continue;
    }
    // DLPack would drop lazy negation and conjugation, and a lazy zero tensor has no memory.
    const std::optional<TensorMemory> memory = find_memory(argument);
    if (!memory || is_true(known.is_neg(argument)) ||
        (memory->is_complex && is_true(known.is_conj(argument)))) {
      return kDispatcher;
    }
    requires_grad = requires_grad || is_true(nb::getattr(argument, known.requires_grad));
  }
  return requires_grad && is_true(known.is_grad_enabled()) ? kDirectWithAutograd : kDirect;
}

const Bindings kBindings([](nb::module_& module) {
  module.def("is_readable", is_readable);
  module.def("way_of", way_of, nb::sig("def way_of(arguments: tuple[object, ...], /) -> int"));
});

}  // namespace
}  // namespace logitkit::python
