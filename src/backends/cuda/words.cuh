// Elements as machine words, for kernels that only move them.
#pragma once

#include <cstdint>

#include "backends/cuda/launch.cuh"
#include "core/alignment.h"

namespace logitkit::cuda {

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

struct ClearArgs {
  Layout<1> layout;
  char* data;
};

template <class Word>
__global__ void __launch_bounds__(kBlockThreads)
    clear_words(const __grid_constant__ ClearArgs args) {
  for (int64_t i = grid_thread(); i < args.layout.count; i += grid_threads()) {
    store_word(args.data + offset_of(args.layout, 0, i) * int64_t{sizeof(Word)}, Word{});
  }
}

// Sets every element of a tensor to zero. It is a template so that only its callers compile it.
template <class Void>
void clear_tensor(Runtime& runtime, const Memory<Void>& data, DType dtype,
                  const Layout<1>& layout) {
  if (layout.count == 0) return;
  if (layout.rank == 1 && layout.inner_stride(0) == 1) {
    return zero_bytes(runtime, data, layout.count * dtype_size(dtype));
  }
  visit_word(dtype_size(dtype), [&](auto word) {
    launch(runtime, clear_words<decltype(word)>, blocks_for(layout.count), kBlockThreads,
           {layout, static_cast<char*>(data)});
  });
}

}  // namespace logitkit::cuda
