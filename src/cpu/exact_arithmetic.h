// Orders and draws must be the same everywhere, also on a thread that its owner has told to treat
// subnormal numbers as zero.
#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace logitkit::cpu {

// While it lives, this thread rounds to nearest and keeps subnormal numbers.
class ExactArithmetic {
 public:
  ExactArithmetic(const ExactArithmetic&) = delete;
  ExactArithmetic& operator=(const ExactArithmetic&) = delete;

#if defined(__x86_64__)
  ExactArithmetic() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
  ~ExactArithmetic() { _mm_setcsr(saved_); }

 private:
  unsigned int saved_;
#elif defined(__aarch64__)
  ExactArithmetic() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    if (saved_ != 0) asm volatile("msr fpcr, xzr" ::: "memory");
  }
  ~ExactArithmetic() {
    if (saved_ != 0) asm volatile("msr fpcr, %0" ::"r"(saved_) : "memory");
  }

 private:
  unsigned long saved_ = 0;
#else
  ExactArithmetic() {}  // NOLINT(modernize-use-equals-default): so that it is not "unused".
  ~ExactArithmetic() = default;
#endif
};

}  // namespace logitkit::cpu
