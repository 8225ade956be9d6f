// Each CUDA thread is a fiber: a coroutine with its own stack, on the host thread that runs the
// grid.
#pragma once

#include <ucontext.h>

#include <cstddef>

namespace standin {

class Fiber {
 public:
  // `body` never returns: between jobs it suspends.
  explicit Fiber(void (*body)());
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Runs the fiber until it calls `suspend`.
  void resume();
  static void suspend();

 private:
  struct Place {
#ifdef __x86_64__
    void* stack_pointer;
#else
    ucontext_t context;
#endif
    const void* stack;
    size_t stack_size;
  };

  static void start();
  static void jump(Place& from, const Place& to);

  void (*body_)();
  Place place_{};
  Place caller_{};
};

}  // namespace standin
