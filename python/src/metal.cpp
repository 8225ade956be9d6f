#include "metal.h"

#include <string>
#include <utility>

#include "arrays.h"
#include "interpreter_exit.h"
#include "torch.h"

namespace logitkit::python {

bool cpu_stands_in_for_metal = false;

namespace {

thread_local bool was_interrupted = false;

template <class... Arguments>
nb::object call(const char* function, const Arguments&... arguments) {
  static nb::handle module;
  const nb::object found = imported(module, "logitkit._torch.metal").attr(function);
  return call_python(found, arguments...);
}

nb::handle storage_of(const void* buffer) {
  return static_cast<PyObject*>(const_cast<void*>(buffer));
}

// Runs `step` with the GIL, and returns the message of what it raised. The library may call a
// launcher from a destructor, so even an interrupt is not thrown here.
template <class Step>
const char* failure_of(const Step& step) {
  thread_local std::string message;
  const AcquiredGil gil;
  try {
    step();
    return nullptr;
  } catch (const nb::python_error& error) {
    message =
        nb::type_name(error.type()).c_str() + std::string(": ") + nb::str(error.value()).c_str();
    was_interrupted = was_interrupted || error.matches(PyExc_KeyboardInterrupt);
    return message.c_str();
  }
}

const char* compile(void* /*user_data*/, const char* source) {
  return failure_of([&] { call("compile_source", source); });
}

const char* launch(void* /*user_data*/, const lk_metal_dispatch* dispatch) {
  return failure_of([&] {
    nb::list buffers;
    for (int slot = 0; slot < dispatch->buffer_count; ++slot)
      buffers.append(storage_of(dispatch->buffers[slot]));
    call("launch", dispatch->kernel, buffers,
         nb::bytes(dispatch->arguments, dispatch->argument_bytes), dispatch->groups,
         dispatch->group_threads);
  });
}

void* allocate(void* /*user_data*/, size_t bytes) {
  PyObject* storage = nullptr;
  failure_of([&] { storage = call("allocate", bytes).release().ptr(); });
  return storage;
}

void deallocate(void* /*user_data*/, void* buffer) {
  const AcquiredGil gil;
  storage_of(buffer).dec_ref();
}

// torch.frombuffer warns of memory that is read-only, so even an upload's is marked as writable.
const char* copy(const char* direction, lk_metal_memory device, const void* host, size_t bytes) {
  constexpr int kWritable = 0x200;  // PyBUF_WRITE, which Python 3.10's limited API does not name.
  return failure_of([&] {
    const nb::object memory = nb::steal(PyMemoryView_FromMemory(
        static_cast<char*>(const_cast<void*>(host)), static_cast<Py_ssize_t>(bytes), kWritable));
    if (!memory) throw nb::python_error();
    call(direction, storage_of(device.buffer), device.offset, memory);
  });
}

const char* upload(void* /*user_data*/, lk_metal_memory to, const void* from, size_t bytes) {
  return copy("upload", to, from, bytes);
}

const char* download(void* /*user_data*/, void* to, lk_metal_memory from, size_t bytes) {
  return copy("download", from, to, bytes);
}

const Bindings kBindings([](nb::module_& module) {
  module.def("let_cpu_stand_in_for_metal", [](bool on) { cpu_stands_in_for_metal = on; });
});

}  // namespace

const lk_metal_launcher& torch_launcher() {
  static constexpr lk_metal_launcher kLauncher{nullptr,    compile, launch,  allocate,
                                               deallocate, upload,  download};
  return kLauncher;
}

void raise_interrupt_of_launcher() {
  if (!std::exchange(was_interrupted, false)) return;
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  throw nb::python_error();
}

void warn_once_of_a_fallback() { call("warn_once_of_a_fallback"); }

void locate_on_metal(nb::handle tensor, View& view) {
  view.device = Device::metal();
  view.data = tensor.attr("untyped_storage")().ptr();
  view.offset = nb::cast<int64_t>(tensor.attr("storage_offset")()) * dtype_size(view.dtype);
}

nb::object metal_tensor(const ConstView& view) {
  return call("view", storage_of(view.data), view.offset,
              loaded_torch()->dtypes[static_cast<int>(view.dtype)], as_tuple(view.shape),
              as_tuple(view.strides));
}

}  // namespace logitkit::python
