// Sets how a thread rounds, so that results do not depend on how its owner has set it up.
#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace logitkit::cpu {

// While it lives, this thread rounds to nearest and reads subnormal numbers as they are.
template <bool kMayFlush>
class FloatMode {
 public:
  FloatMode() : saved_(read()) { write(kWanted, saved_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;
  ~FloatMode() { write(saved_, kWanted); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kWanted = _MM_MASK_MASK | (kMayFlush ? _MM_FLUSH_ZERO_ON : 0);
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode, uint64_t /*now*/) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kWanted = 0;
  static uint64_t read() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode, uint64_t now) {
    if (mode != now) asm volatile("msr fpcr, %0" ::"r"(mode) : "memory");
  }
#else
  static constexpr uint64_t kWanted = 0;
  static uint64_t read() { return 0; }
  static void write(uint64_t /*mode*/, uint64_t /*now*/) {}
#endif

  uint64_t saved_;
};

// For orders and draws, which must be the same everywhere.
using ExactArithmetic = FloatMode<false>;
// On x86 subnormal results become zero. Producing one can take a hundred cycles there, and the
// exponentials of logits far below their maximum are full of them.
using FlushToZero = FloatMode<true>;

}  // namespace logitkit::cpu
