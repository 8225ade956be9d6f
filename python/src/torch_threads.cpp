#include "torch_threads.h"

#include <dlfcn.h>
#include <pthread.h>

#include <cstdint>
#include <fstream>
#include <sstream>
#include <string>

#include "module.h"

namespace logitkit::python {
namespace {

// From torch's stable C interface.
struct TorchThreads {
  using Range = void (*)(int64_t begin, int64_t end, void* context);
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Range range, void* context);
  int32_t (*count)(uint32_t* out);
};

// For a fork that came before this module was loaded. Linux keeps a flag for it, in the ninth field
// of a process's status.
bool was_forked() {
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
}

bool in_forked_child = was_forked();
const int kForkWatch = pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });

const TorchThreads& torch_threads() {
  static const TorchThreads found = [] {
    TorchThreads threads{};
    if (void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD)) {
      threads.parallel_for =
          reinterpret_cast<decltype(threads.parallel_for)>(dlsym(library, "torch_parallel_for"));
      threads.count =
          reinterpret_cast<decltype(threads.count)>(dlsym(library, "torch_get_num_threads"));
    }
    return threads;
  }();
  return found;
}

void run_on_torch(int count, const std::function<void(int)>& task) {
  const auto range = [](int64_t begin, int64_t end, void* context) {
    const auto& function = *static_cast<const std::function<void(int)>*>(context);
    for (auto i = static_cast<int>(begin); i < end; ++i) function(i);
  };
  torch_threads().parallel_for(0, count, 1, range, const_cast<std::function<void(int)>*>(&task));
}

const Bindings kBindings([](nb::module_& module) {
  module.def("in_forked_child", [] { return in_forked_child; });
});

}  // namespace

int torch_thread_count() {
  uint32_t count = 0;
  if (torch_threads().count != nullptr) torch_threads().count(&count);
  return static_cast<int>(count);
}

ParallelFor torch_parallel_for() {
  const bool usable =
      kForkWatch == 0 && !in_forked_child && torch_threads().parallel_for != nullptr;
  return usable ? ParallelFor(run_on_torch) : nullptr;
}

}  // namespace logitkit::python
