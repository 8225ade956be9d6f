// Elements as machine words, for kernels that only move them.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/layout.h"

namespace logitkit::cuda {

// The widest access, up to 128 bits, that every address and step it has seen is a multiple of.
class Alignment {
 public:
  Alignment& see(int64_t bytes) {
    bits_ |= static_cast<uint64_t>(bytes);
    return *this;
  }
  Alignment& see_address(const void* address) {
    bits_ |= reinterpret_cast<uintptr_t>(address);
    return *this;
  }
  // The strides of the first `axes` axes, in units of `bytes`.
  template <int N>
  Alignment& see(const Layout<N>& layout, int operand, int axes, int64_t bytes = 1) {
    for (int axis = 0; axis < axes; ++axis) see(layout.strides[axis][operand] * bytes);
    return *this;
  }

  int bytes() const { return static_cast<int>(bits_ & (~bits_ + 1)); }

 private:
  uint64_t bits_ = 16;
};

// Calls `visit(Word{})` with an unsigned type of 1, 2, 4, 8 or 16 bytes.
template <class Visitor>
void visit_word(int bytes, const Visitor& visit) {
  switch (bytes) {
    case 1:
      return visit(uint8_t{});
    case 2:
      return visit(uint16_t{});
    case 4:
      return visit(uint32_t{});
    case 8:
      return visit(uint64_t{});
    default:
      return visit(uint4{});
  }
}

// The elements may have any type, so the host stand-in must not assume that they are words.
template <class Word>
__device__ Word load_word(const char* from) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const Word*>(from);
#else
  Word word;
  memcpy(&word, __builtin_assume_aligned(from, sizeof word), sizeof word);
  return word;
#endif
}

template <class Word>
__device__ void store_word(char* to, const Word& word) {
#ifdef __CUDA_ARCH__
  *reinterpret_cast<Word*>(to) = word;
#else
  memcpy(__builtin_assume_aligned(to, sizeof word), &word, sizeof word);
#endif
}

template <class Word>
__device__ Word repeated_byte(uint8_t byte) {
  const unsigned four = byte * 0x01010101U;
  if constexpr (sizeof(Word) == sizeof(uint4)) {
    return {four, four, four, four};
  } else {
    return static_cast<Word>(uint64_t{four} << 32 | four);
  }
}

}  // namespace logitkit::cuda
