// x86 processors can take a hundred cycles to produce a subnormal number, and the exponentials of
// logits far below their maximum are full of them.
#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace logitkit::cpu {

// While it lives, this thread rounds to nearest and turns subnormal results into zero. That also
// keeps results independent of how the caller's threads were set up.
class FlushToZero {
 public:
  FlushToZero(const FlushToZero&) = delete;
  FlushToZero& operator=(const FlushToZero&) = delete;

#ifdef __x86_64__
  FlushToZero() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(saved_); }

 private:
  unsigned int saved_;
#else
  FlushToZero() {}  // NOLINT(modernize-use-equals-default): so that it is not "unused".
  ~FlushToZero() = default;
#endif
};

}  // namespace logitkit::cpu
