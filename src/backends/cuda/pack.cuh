// Reads and writes a row in packs of 128 bits. Which elements a pack holds never depends on the
// row's address, so neither do the bits of a sum; and no byte outside the row is touched.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "rules/number.h"

namespace logitkit::cuda {

inline constexpr int kPackBytes = 16;

template <class T>
inline constexpr int kPack = kPackBytes / sizeof(T);

template <class T>
struct Pack {
  T of[kPack<T>];
};

template <class T, class Real>
__device__ void widen_pack(const Pack<T>& pack, Real (&numbers)[kPack<T>]) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    // One instruction for each element. The compiler takes two for the upper half of a word.
    const auto words = bits_as<Pack<uint32_t>>(pack);
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) {
      numbers[j] = bits_as<float>(j % 2 == 0 ? words.of[j / 2] << 16 : words.of[j / 2] & ~0xFFFFU);
    }
  } else {
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) numbers[j] = widen(pack.of[j]);
  }
}

template <class T, class Real>
__device__ Pack<T> narrow_pack(const Real (&numbers)[kPack<T>]) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 2) {
    Pack<uint32_t> words;  // One instruction rounds two elements.
#pragma unroll
    for (int j = 0; j < kPack<T>; j += 2) {
      words.of[j / 2] = std::is_same_v<T, BFloat16>
                            ? bits_as<uint32_t>(__floats2bfloat162_rn(numbers[j], numbers[j + 1]))
                            : bits_as<uint32_t>(__floats2half2_rn(numbers[j], numbers[j + 1]));
    }
    return bits_as<Pack<T>>(words);
  } else  // NOLINT(readability-else-after-return)
#endif
  {
    Pack<T> pack;
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) pack.of[j] = narrow<T>(numbers[j]);
    return pack;
  }
}

template <class T>
struct Row {
  T* data;
  int64_t stride;
  int64_t size;

  // Bytes by which element `index` is past a pack's alignment.
  __device__ int misalignment(int64_t index) const {
    return static_cast<int>((reinterpret_cast<uintptr_t>(data) + index * sizeof(T)) % kPackBytes);
  }
};

// The 16 bytes that begin `shift` bytes into `low` and go on into `high`. It picks among registers,
// because an index that is not a constant would move them to memory.
__device__ inline uint4 splice(const uint4& low, const uint4& high, int shift) {
  unsigned words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = (shift & 8) != 0 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = (shift & 4) != 0 ? words[i + 1] : words[i];
  const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * (shift & 3)); };
  return {word(0), word(1), word(2), word(3)};
}

// One pack, an element at a time.
template <class T>
__device__ uint4 gather_pack(const Row<const T>& row, int64_t first, T padding) {
  Pack<T> pack;
#pragma unroll
  for (int j = 0; j < kPack<T>; ++j) {
    const int64_t index = first + j;
    pack.of[j] = index >= 0 && index < row.size ? row.data[index * row.stride] : padding;
  }
  return bits_as<uint4>(pack);
}

// Loads the packs that begin at first, first + step, ... All loads are issued before any is used.
// `step` is whole packs, `first` may be negative, and elements outside the row become `padding`.
template <class T, int kCount>
__device__ void load_packs(const Row<const T>& row, int64_t first, int step, T padding,
                           Pack<T> (&packs)[kCount]) {
  const int shift = row.misalignment(first);
  const int margin = shift == 0 ? 0 : kPack<T>;
  const auto is_inside = [&](int64_t begin, int64_t end) {
    return row.stride == 1 && begin >= margin && end + margin <= row.size;
  };
  const auto* aligned =
      reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(row.data + first) - shift);
  const int stride = step / kPack<T>;
  // Both paths make whole words, since merging them as halves would cost an instruction for each.
  uint4 bits[kCount];
  if (is_inside(first, first + (kCount - 1) * step + kPack<T>)) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) bits[k] = aligned[k * stride];
    if (shift != 0) {
      // The second load finds its bytes in the L1 cache, where the next lane's first load put them.
#pragma unroll
      for (int k = 0; k < kCount; ++k) bits[k] = splice(bits[k], aligned[k * stride + 1], shift);
    }
  } else {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const int64_t begin = first + k * step;
      if (kCount > 1 && shift == 0 && is_inside(begin, begin + kPack<T>)) {
        bits[k] = aligned[k * stride];
      } else if (kCount > 1 && begin >= row.size) {
        bits[k] = gather_pack(Row<const T>{}, 0, padding);
      } else {
        bits[k] = gather_pack(row, begin, padding);
      }
    }
  }
#pragma unroll
  for (int k = 0; k < kCount; ++k) packs[k] = bits_as<Pack<T>>(bits[k]);
}

// The first index, at most 0, from which a row's packs are aligned. store_pack needs that.
template <class T>
__device__ int first_aligned_index(const Row<T>& row) {
  return row.stride == 1 ? -row.misalignment(0) / static_cast<int>(sizeof(T)) : 0;
}

// Elements outside the row are dropped.
template <class T>
__device__ void store_pack(const Row<T>& row, int64_t first, const Pack<T>& pack) {
  if (row.stride == 1 && first >= 0 && first + kPack<T> <= row.size) {
    // Marked as streaming, so that results do not push rows that are read again out of the L2
    // cache.
    __stcs(reinterpret_cast<uint4*>(row.data + first), bits_as<uint4>(pack));
    return;
  }
#pragma unroll
  for (int j = 0; j < kPack<T>; ++j) {
    const int64_t index = first + j;
    if (index >= 0 && index < row.size) row.data[index * row.stride] = pack.of[j];
  }
}

// kPack<T> elements of a row with any float dtype, as numbers; 0 outside the row.
template <class T, class Real>
__device__ void load_numbers(const void* data, DType dtype, int64_t offset, int64_t stride,
                             int64_t size, int64_t first, Real (&numbers)[kPack<T>]) {
  visit_float(dtype, [&](auto type) {
    using Stored = decltype(type);
    const Row<const Stored> row{static_cast<const Stored*>(data) + offset, stride, size};
    // A wider type takes several packs; a narrower one fills part of one.
    Pack<Stored> packs[(kPack<T> + kPack<Stored> - 1) / kPack<Stored>];
    load_packs(row, first, kPack<Stored>, Stored{}, packs);
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) {
      numbers[j] = static_cast<Real>(widen(packs[j / kPack<Stored>].of[j % kPack<Stored>]));
    }
  });
}

}  // namespace logitkit::cuda
