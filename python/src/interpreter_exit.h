// Lets the interpreter exit while a daemon thread is inside a call.
//
// Before 3.14, Python ends such a thread with pthread_exit as soon as it asks for Python's lock.
// That unwinds the thread's stack like an exception. Destructors then touch Python objects without
// the lock, and the first noexcept function on the way aborts the process. So we make the thread
// sleep until the process ends, which is what later releases of Python do themselves.
#pragma once

#include "module.h"

namespace logitkit::python {

// From now on the calling thread sleeps where Python's exit would make it abort. That covers the
// noexcept functions that take the lock, in nanobind and in the torch operators that we call.
void protect_thread_at_exit();

// Never returns if another thread is finalizing the interpreter.
void sleep_if_python_is_exiting();

// Holds Python's lock, for a call from C++ back into Python.
class PythonCallback {
 public:
  // If Python ends the thread within `function`, the unwinding stops here.
  template <class... Arguments>
  nb::object call(nb::handle function, const Arguments&... arguments) const {
    const ExitCheck check;
    return function(arguments...);
  }

 private:
  struct ExitCheck {
    ExitCheck() { sleep_if_python_is_exiting(); }
    ExitCheck(const ExitCheck&) = delete;
    ExitCheck& operator=(const ExitCheck&) = delete;
    ~ExitCheck() { sleep_if_python_is_exiting(); }
  };

  ExitCheck check_;  // First, because asking a finalized interpreter for its lock would crash.
  nb::gil_scoped_acquire locked_;
};

}  // namespace logitkit::python
