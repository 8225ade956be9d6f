#include "contexts.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <utility>

#include "arrays.h"
#include "core/runtime.h"
#include "interpreter_exit.h"
#include "metal.h"
#include "module.h"
#include "torch.h"

namespace logitkit::python {
namespace {

int chosen_threads = 0;  // 0 until set_num_threads. Guarded by the GIL.
thread_local bool deferred_checks = false;

// A thread has more than one context for a device only after a call from within a call. Python code
// that allocates or multiplies for us can be interrupted by a signal handler or a torch function
// mode, which may call us.
struct ThreadContexts {
  std::list<Context> cpu;
  int default_threads = 1;
  // Never destroyed, because a captured graph may outlive the thread and points at their status.
  std::map<int, std::list<Context>*> cuda;
  // Never destroyed, because that would need the GIL while the thread ends.
  std::list<Context>* metal = nullptr;
};

template <class MakeOptions>
Context& idle_context(std::list<Context>& contexts, const MakeOptions& make_options) {
  for (Context& context : contexts) {
    if (!runtime_of(context).busy) return context;
  }
  return contexts.emplace_back(make_options());
}

ThreadContexts& thread_contexts() {
  thread_local ThreadContexts contexts;
  return contexts;
}

// Workspace comes from torch's caching allocator, for the current stream. Python is called only if
// the stable interface is missing or fails.
Allocator torch_allocator(Device device) {
  struct Blocks {
    std::map<void*, StableTensor> stable;
    std::map<void*, nb::object> python;
  };
  const auto blocks = std::make_shared<Blocks>();
  const auto allocate = [blocks, device](size_t bytes) {
    const ConstView layout{nullptr, DType::kUInt8, {static_cast<int64_t>(bytes)}, {1}, device};
    if (StableTensor tensor = StableTensor::allocate(layout)) {
      void* const memory = tensor.data();
      blocks->stable.emplace(memory, std::move(tensor));
      return memory;
    }
    const AcquiredGil gil;
    const nb::object workspace = nb::module_::import_("logitkit._torch.tensors").attr("workspace");
    const nb::object tensor = call_python(workspace, bytes, device.index);
    void* const memory = read_array("workspace", "memory", tensor).data;
    blocks->python.emplace(memory, tensor);
    return memory;
  };
  const auto deallocate = [blocks](void* memory) {
    if (blocks->stable.erase(memory) > 0) return;
    const AcquiredGil gil;
    blocks->python.erase(memory);
  };
  return {allocate, deallocate};
}

Context& cpu_context(bool from_torch) {
  ThreadContexts& contexts = thread_contexts();
  if (contexts.cpu.empty()) contexts.default_threads = contexts.cpu.emplace_back().num_threads();
  Context& context = idle_context(contexts.cpu, [] { return ContextOptions{}; });
  const int host_threads = from_torch ? torch_thread_count() : 0;
  const int usual = host_threads > 0 ? host_threads : contexts.default_threads;
  const int threads = chosen_threads > 0 ? chosen_threads : usual;
  Executor& executor = runtime_of(context).executor;
  executor.set_num_threads(threads);
  executor.set_host_threads(threads <= host_threads ? torch_parallel_for() : nullptr);
  return context;
}

Context& cuda_context(Device device) {
  std::list<Context>*& contexts = thread_contexts().cuda[device.index];
  if (contexts == nullptr) contexts = new std::list<Context>;
  Context& context = idle_context(*contexts, [&] {
    return ContextOptions{.device = device, .allocator = torch_allocator(device)};
  });
  context.set_stream(current_torch_stream(device));
  return context;
}

// What runs on the CPU takes torch's threads, since a pool of the context's own would never end.
Context& metal_context() {
  std::list<Context>*& contexts = thread_contexts().metal;
  if (contexts == nullptr) contexts = new std::list<Context>;
  const size_t known = contexts->size();
  Context& context = idle_context(*contexts, [] {
    ParallelFor threads = torch_parallel_for();
    return ContextOptions{.device = Device::metal(),
                          .num_threads = threads ? torch_thread_count() : 1,
                          .parallel_for = std::move(threads),
                          .metal_launcher = &torch_launcher()};
  });
  raise_interrupt_of_launcher();
  if (contexts->size() > known) warn_once_of_a_fallback();
  return context;
}

// Clears the deferred error of each of this thread's contexts, and raises the first.
void check_contexts() {
  ThreadContexts& contexts = thread_contexts();
  std::exception_ptr first;
  const auto check = [&](Context& context) {
    try {
      context.check();
    } catch (...) {
      if (!first) first = std::current_exception();
    }
  };
  for (Context& context : contexts.cpu) check(context);
  if (contexts.metal != nullptr) std::ranges::for_each(*contexts.metal, check);
  for (const auto& [index, of_device] : contexts.cuda) {
    for (Context& context : *of_device) {
      // Calls and graphs may have run on any of the device's streams.
      nb::module_::import_("torch").attr("cuda").attr("synchronize")(index);
      context.set_stream(current_torch_stream(Device::cuda(index)));
      check(context);
    }
  }
  if (first) std::rethrow_exception(first);
}

nb::dict describe_build() {
  const Info facts = info();
  nb::dict fields;
  fields["version"] = facts.version;
  fields["simd_target"] = facts.simd_target;
  fields["simd_targets"] = nb::tuple(nb::cast(facts.simd_targets));
  fields["num_threads"] = chosen_threads > 0 ? chosen_threads : facts.num_threads;
  fields["built_with_cuda"] = facts.built_with_cuda;
  fields["cuda_devices"] = nb::tuple(nb::cast(facts.cuda_devices));
  fields["metal_fallback"] = facts.metal_fallback;
  return fields;
}

const Bindings kBindings([](nb::module_& module) {
  module.attr("version") = LOGITKIT_VERSION;
  module.def("info", describe_build, nb::sig("def info() -> dict[str, typing.Any]"));
  module.def("check", check_contexts);
  module.def("set_num_threads", [](int threads) {
    Context().set_num_threads(threads);  // Throws if the number is invalid.
    chosen_threads = threads;
  });
  module.def("swap_deferred_checks", [](bool on) { return std::exchange(deferred_checks, on); });
});

}  // namespace

Context& prepare_context(Device device, bool from_torch) {
  Context& context = device.type == DeviceType::kCpu    ? cpu_context(from_torch)
                     : device.type == DeviceType::kCuda ? cuda_context(device)
                                                        : metal_context();
  context.set_deferred_checks(deferred_checks);
  return context;
}

}  // namespace logitkit::python
