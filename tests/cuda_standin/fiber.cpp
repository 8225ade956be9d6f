#include "fiber.h"

#include <sys/mman.h>

#include <new>

// AddressSanitizer must be told of each change of stack. In other builds these functions are null.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {
__attribute__((weak)) void __sanitizer_start_switch_fiber(void**, const void*, size_t);
__attribute__((weak)) void __sanitizer_finish_switch_fiber(void*, const void**, size_t*);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

#ifdef __x86_64__
// Written in assembly, because swapcontext makes a system call and a shuffle takes 64 switches.
extern "C" void standin_switch_stack(void** from, void* to);
asm(R"(
  .pushsection .text
  .type standin_switch_stack, @function
standin_switch_stack:
  .irp r, rbp, rbx, r12, r13, r14, r15
  push %\r
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp r, r15, r14, r13, r12, rbx, rbp
  pop %\r
  .endr
  ret
  .popsection
)");
#endif

namespace standin {
namespace {

constexpr size_t kStackBytes = size_t{256} << 10;

Fiber* running = nullptr;

}  // namespace

Fiber::Fiber(void (*body)()) : body_(body) {
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stack == MAP_FAILED) throw std::bad_alloc();  // NOLINT(performance-no-int-to-ptr)
  place_.stack = stack;
  place_.stack_size = kStackBytes;
#ifdef __x86_64__
  // Stacks start at different offsets, or all their busy parts would share one set of the cache.
  static size_t created = 0;
  void** top = static_cast<void**>(stack) + kStackBytes / sizeof(void*) - ++created % 64 * 40;
  top[-2] = reinterpret_cast<void*>(&start);
  place_.stack_pointer = top - 8;
#else
  getcontext(&place_.context);
  place_.context.uc_stack = {.ss_sp = stack, .ss_size = kStackBytes};
  makecontext(&place_.context, &start, 0);
#endif
}

void Fiber::start() {
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(nullptr, &running->caller_.stack, &running->caller_.stack_size);
  }
  running->body_();
}

void Fiber::jump(Place& from, const Place& to) {
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber != nullptr) {
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_size);
  }
#ifdef __x86_64__
  standin_switch_stack(&from.stack_pointer, to.stack_pointer);
#else
  swapcontext(&from.context, &to.context);
#endif
  if (__sanitizer_finish_switch_fiber != nullptr) {
    Place& left = &from == &running->place_ ? running->caller_ : running->place_;
    __sanitizer_finish_switch_fiber(fake_stack, &left.stack, &left.stack_size);
  }
}

void Fiber::resume() {
  running = this;
  jump(caller_, place_);
}

void Fiber::suspend() { jump(running->place_, running->caller_); }

}  // namespace standin
