// Lets the interpreter exit while a daemon thread is inside a call.
//
// Before 3.14, Python ends such a thread with pthread_exit as soon as it asks for the GIL. That
// unwinds the thread's stack like an exception. Destructors then touch Python objects without the
// GIL, and the first noexcept function on the way aborts the process. So we make the thread sleep
// until the process ends, which is what later releases of Python do themselves.
#pragma once

#include "module.h"

namespace logitkit::python {

// From now on the calling thread sleeps where Python's exit would make it abort. That covers the
// noexcept functions that take the GIL, in nanobind and in the torch operators that we call.
void protect_thread_at_exit();

// Never returns if another thread is finalizing the interpreter.
void sleep_if_python_is_exiting();

// Checks for the interpreter's exit on construction and on destruction, which stops the unwinding.
struct ExitCheck {
  ExitCheck() { sleep_if_python_is_exiting(); }
  ExitCheck(const ExitCheck&) = delete;
  ExitCheck& operator=(const ExitCheck&) = delete;
  ~ExitCheck() { sleep_if_python_is_exiting(); }
};

// Takes the GIL, for a call back into Python while an operator runs.
class AcquiredGil {
  ExitCheck check_;  // This comes first, because asking a finalized interpreter would crash.
  nb::gil_scoped_acquire acquired_;
};

// Calls a Python function, during which Python may end the thread. The GIL must be held.
template <class... Arguments>
nb::object call_python(nb::handle function, const Arguments&... arguments) {
  const ExitCheck check;
  return function(arguments...);
}

}  // namespace logitkit::python
