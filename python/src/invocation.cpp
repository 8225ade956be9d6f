#include "invocation.h"

#include <set>
#include <string>

#include "arrays.h"
#include "contexts.h"
#include "core/runtime.h"
#include "core/text.h"
#include "interpreter_exit.h"
#include "logitkit/error.h"

namespace logitkit::python {

const char* lasting_name(std::string_view name) {
  static auto* const names = new std::set<std::string, std::less<>>;  // Guarded by Python's lock.
  const auto found = names->find(name);
  return (found != names->end() ? found : names->emplace(name).first)->c_str();
}

View Invocation::read(const char* name, nb::handle array, bool to_write) {
  protect_thread_at_exit();
  const Array found = read_array(op_, name, array);
  if (to_write && !found.writable) {
    throw ValueError({.op = op_, .argument = name}, text(name, " is read-only."));
  }
  if (!device_) {
    device_ = found.view.device;
    from_torch_ = found.is_tensor;
  }
  return found.view;
}

ConstView Invocation::input(const char* name, nb::handle array) { return read(name, array, false); }

View Invocation::output(const char* name, nb::handle array) { return read(name, array, true); }

std::optional<ConstView> Invocation::optional_input(const char* name, nb::handle array) {
  return array.is_none() ? std::nullopt : std::optional(input(name, array));
}

std::optional<View> Invocation::optional_output(const char* name, nb::handle array) {
  return array.is_none() ? std::nullopt : std::optional(output(name, array));
}

NumberOrView Invocation::number_or_input(const char* name, nb::handle value) {
  if (PyFloat_Check(value.ptr()) || PyLong_Check(value.ptr())) return nb::cast<double>(value);
  return input(name, value);
}

Invocation::Lease::Lease(const Invocation& invocation)
    : context(prepare_context(invocation.device_.value_or(Device{}), invocation.from_torch_)) {
  runtime_of(context).discards_faults = invocation.discards_faults_;
}

// torch's allocator caches the memory, and knows which streams and graphs still use it.
Invocation::Lease::~Lease() {
  Runtime& runtime = runtime_of(context);
  if (runtime.device.type == DeviceType::kCuda && !runtime.busy) runtime.workspace.release();
}

}  // namespace logitkit::python
