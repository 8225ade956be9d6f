#include "torch.h"

#include <dlfcn.h>
#include <pthread.h>
#ifdef __APPLE__
#include <sys/sysctl.h>
#include <unistd.h>
#endif

#include <atomic>
#include <fstream>
#include <sstream>
#include <string>

#include "core/dtype.h"

namespace logitkit::python {
namespace {

// torch's extension module, once it is loaded. dlsym also searches the libraries that it depends
// on, whose names and folders differ between systems.
void* torch_extension = nullptr;

// A function of the stable interface, or null if this torch lacks it.
template <class Function>
Function* find(const std::string& name) {
  if (torch_extension == nullptr) return nullptr;
  return reinterpret_cast<Function*>(dlsym(torch_extension, name.c_str()));
}

// The number that torch gives a dtype or a type of device, or -1.
int32_t find_code(const std::string& name) {
  auto* const code = find<int32_t()>("aoti_torch_" + name);
  return code != nullptr ? code() : -1;
}

// The signatures are those of torch/csrc/stable/c/shim.h and the headers that it includes. A
// tensor is an opaque handle, and a status of 0 is success.
struct StableInterface {
  using Status = int32_t;
  using Sizes = const int64_t*;
  using Range = void(int64_t begin, int64_t end, void* context);
  using EmptyStrided = Status(int64_t rank, Sizes shape, Sizes strides, int32_t dtype,
                              int32_t device_type, int32_t device_index, void** tensor);
  using FromBlob = Status(void* data, int64_t rank, Sizes shape, Sizes strides, int64_t offset,
                          int32_t dtype, int32_t device_type, int32_t device_index, void** tensor);
  using ParallelFor = Status(int64_t begin, int64_t end, int64_t grain, Range*, void* context);

  StableInterface() {
    for (int i = 0; i < kNumDTypes; ++i) {
      dtype_codes[i] = find_code(std::string("dtype_") + dtype_name(static_cast<DType>(i)));
    }
  }

  int32_t code_of(DType dtype) const { return dtype_codes[static_cast<size_t>(dtype)]; }
  int32_t code_of(Device device) const { return device == Device{} ? cpu : cuda; }

  std::array<int32_t, kNumDTypes> dtype_codes{};
  int32_t cpu = find_code("device_type_cpu");
  int32_t cuda = find_code("device_type_cuda");
  EmptyStrided* empty_strided = find<EmptyStrided>("aoti_torch_empty_strided");
  FromBlob* from_blob = find<FromBlob>("aoti_torch_create_tensor_from_blob");
  Status (*data_of)(void*, void**) = find<Status(void*, void**)>("aoti_torch_get_data_ptr");
  Status (*release)(void*) = find<Status(void*)>("aoti_torch_delete_tensor_object");
  ParallelFor* parallel_for = find<ParallelFor>("torch_parallel_for");
  Status (*thread_count)(uint32_t*) = find<Status(uint32_t*)>("torch_get_num_threads");
  bool (*is_grad_enabled)() = find<bool()>("aoti_torch_grad_mode_is_enabled");
  // These two came with torch 2.14, and `is_neg` with 2.16.
  Status (*from_python)(void* object,
                        void** tensor) = find<Status(void*, void**)>("torch_tensor_from_pyobject");
  Status (*to_python)(void*, void* type, void** object) =
      find<Status(void*, void*, void**)>("torch_tensor_to_pyobject");
  Status (*is_neg)(void*, bool*) = find<Status(void*, bool*)>("torch_is_neg");
};

// The functions are looked up once, so this must not be called before there is a Torch.
const StableInterface& stable() {
  static const StableInterface found;
  return found;
}

// The tests clear this to take the route of an older torch.
std::atomic<bool> may_use_stable_tensors = true;

bool has_stable_tensors() { return may_use_stable_tensors && stable().to_python != nullptr; }

bool is_true(const nb::object& answer) { return answer.ptr() == Py_True; }

// Detects a fork that came before this module was loaded.
bool was_forked() {
#ifdef __APPLE__
  int name[] = {CTL_KERN, KERN_PROC, KERN_PROC_PID, getpid()};
  kinfo_proc process{};
  size_t size = sizeof process;
  return sysctl(name, 4, &process, &size, nullptr, 0) == 0 &&
         (process.kp_proc.p_flag & P_EXEC) == 0;
#else
  // Linux keeps a flag for it in the ninth field of a process's status.
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  // The second field is the program's name, which may hold anything.
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string skipped;
  for (int field = 3; field < 9; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
#endif
}

bool in_forked_child = was_forked();
const int kForkWatch = pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });

void run_on_torch(int count, const std::function<void(int)>& task) {
  const auto range = [](int64_t begin, int64_t end, void* context) {
    const auto& function = *static_cast<const std::function<void(int)>*>(context);
    for (auto i = static_cast<int>(begin); i < end; ++i) function(i);
  };
  stable().parallel_for(0, count, 1, range, const_cast<std::function<void(int)>*>(&task));
}

const Bindings kBindings([](nb::module_& module) {
  module.def("in_forked_child", [] { return in_forked_child; });
  module.def("allow_stable_tensors", [](bool allowed) { may_use_stable_tensors = allowed; });
});

}  // namespace

Torch::Torch(nb::handle torch)
    : tensor(torch.attr("Tensor")),
      parameter(torch.attr("nn").attr("Parameter")),
      forward_ad_(torch.attr("autograd").attr("forward_ad")),
      level_name_(nb::steal(PyUnicode_InternFromString("_current_level"))),
      requires_grad_name_(nb::steal(PyUnicode_InternFromString("requires_grad"))),
      is_grad_enabled_(torch.attr("is_grad_enabled")),
      is_autocasting_(torch.attr("_C").attr("_is_any_autocast_enabled")),
      is_neg_(tensor.attr("is_neg")),
      is_conj_(tensor.attr("is_conj")),
      interceptors_{torch.attr("_C").attr("_len_torch_dispatch_stack"),
                    torch.attr("_C").attr("_are_functorch_transforms_active"),
                    torch.attr("_C").attr("_is_tracing")} {
  if (const nb::object file = nb::getattr(torch.attr("_C"), "__file__", nb::none());
      !file.is_none()) {
    const nb::bytes path(nb::module_::import_("os").attr("fsencode")(file));
    torch_extension = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  }
  for (int i = 0; i < kNumDTypes; ++i) {
    dtypes[i] = nb::getattr(torch, dtype_name(static_cast<DType>(i)), nb::none());
  }
}

bool Torch::is_intercepting() const {
  for (const nb::object& is_on : interceptors_) {
    if (PyObject_IsTrue(is_on().ptr()) != 0) return true;
  }
  return false;
}

bool Torch::is_in_forward_mode() const {
  return nb::cast<int>(nb::getattr(forward_ad_, level_name_)) >= 0;
}

bool Torch::is_grad_enabled() const {
  return has_stable_tensors() ? stable().is_grad_enabled() : is_true(is_grad_enabled_());
}

bool Torch::is_autocasting() const { return is_true(is_autocasting_()); }

bool Torch::requires_grad(nb::handle plain_tensor) const {
  return is_true(nb::getattr(plain_tensor, requires_grad_name_));
}

bool Torch::is_lazy(nb::handle plain_tensor, DType dtype) const {
  if (is_complex(dtype) && is_true(is_conj_(plain_tensor))) return true;
  const StableInterface& torch = stable();
  void* handle = nullptr;
  if (!has_stable_tensors() || torch.is_neg == nullptr ||
      torch.from_python(plain_tensor.ptr(), &handle) != 0) {
    return is_true(is_neg_(plain_tensor));
  }
  bool is_negated = true;
  torch.is_neg(handle, &is_negated);
  torch.release(handle);
  return is_negated;
}

const Torch* loaded_torch() {
  static const Torch* found = nullptr;  // Guarded by the GIL.
  if (found != nullptr) return found;
  const nb::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  // Importing again waits for an import that another thread has begun.
  if (torch && !torch.is_none()) found = new Torch(nb::module_::import_("torch"));
  return found;
}

StableTensor StableTensor::allocate(const ConstView& layout) {
  const StableInterface& torch = stable();
  StableTensor tensor;
  void* handle = nullptr;
  if (has_stable_tensors() && torch.code_of(layout.dtype) >= 0 &&
      torch.empty_strided(layout.rank(), layout.shape.begin(), layout.strides.begin(),
                          torch.code_of(layout.dtype), torch.code_of(layout.device),
                          layout.device.index, &handle) == 0) {
    tensor.handle_.reset(handle);
  }
  return tensor;
}

StableTensor StableTensor::wrap(const ConstView& memory) {
  const StableInterface& torch = stable();
  StableTensor tensor;
  void* handle = nullptr;
  if (has_stable_tensors() && torch.code_of(memory.dtype) >= 0 &&
      torch.from_blob(const_cast<void*>(memory.data), memory.rank(), memory.shape.begin(),
                      memory.strides.begin(), 0, torch.code_of(memory.dtype),
                      torch.code_of(memory.device), memory.device.index, &handle) == 0) {
    tensor.handle_.reset(handle);
  }
  return tensor;
}

void* StableTensor::data() const {
  void* data = nullptr;
  stable().data_of(handle_.get(), &data);
  return data;
}

nb::object StableTensor::to_python() const {
  void* object = nullptr;
  if (stable().to_python(handle_.get(), nullptr, &object) != 0) throw std::bad_alloc();
  return nb::steal(static_cast<PyObject*>(object));
}

void StableTensor::Delete::operator()(void* handle) const { stable().release(handle); }

int torch_thread_count() {
  uint32_t count = 0;
  if (stable().thread_count != nullptr) stable().thread_count(&count);
  return static_cast<int>(count);
}

ParallelFor torch_parallel_for() {
  const bool usable = kForkWatch == 0 && !in_forked_child && stable().parallel_for != nullptr;
  return usable ? ParallelFor(run_on_torch) : nullptr;
}

}  // namespace logitkit::python
