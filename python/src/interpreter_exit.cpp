#include "interpreter_exit.h"

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <exception>

namespace logitkit::python {
namespace {

thread_local bool is_protected = false;
thread_local bool is_exiting_thread = false;
std::atomic<bool> exit_has_begun = false;
std::atomic<std::terminate_handler> earlier_handler = nullptr;

// This function became public in Python 3.13, and one binary serves the releases on both sides.
const auto is_finalizing = [] {
  void* const found = dlsym(RTLD_DEFAULT, "Py_IsFinalizing");
  return reinterpret_cast<int (*)()>(found ? found : dlsym(RTLD_DEFAULT, "_Py_IsFinalizing"));
}();

[[noreturn]] void on_terminate() {
  if (is_protected) sleep_if_python_is_exiting();
  if (const std::terminate_handler handler = earlier_handler) handler();
  std::abort();  // A terminate handler must not return.
}

// Python calls this on the thread that goes on to finalize it. Other threads keep running until
// then, because a later exit function may wait for them.
void begin_exit() {
  is_exiting_thread = true;
  if (!exit_has_begun.exchange(true)) earlier_handler = std::set_terminate(on_terminate);
}

const Bindings kBindings([](nb::module_& /*module*/) {
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(begin_exit));
});

}  // namespace

void protect_thread_at_exit() { is_protected = true; }

void sleep_if_python_is_exiting() {
  if (!exit_has_begun || is_exiting_thread || is_finalizing() == 0) return;
  while (true) pause();
}

}  // namespace logitkit::python
