// Reads and writes a row in packs of 128 bits. A load's packs are counted from the start of the
// row, so the bits of a sum do not depend on the row's address. No byte outside the row is touched.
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
    // This is one instruction for each element. widen() takes two for the upper half of a word.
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
__device__ Pack<T> repeated_pack(T value) {
  Pack<T> pack;
#pragma unroll
  for (T& element : pack.of) element = value;
  return pack;
}

// values[place] = value, if there is such a place. Indexing would move the array to local memory.
template <class Real, int kCount>
__device__ void replace_element(Real (&values)[kCount], int place, Real value) {
  if (place < 0 || place >= kCount) return;
#pragma unroll
  for (int j = 0; j < kCount; ++j) values[j] = j == place ? value : values[j];
}

// A distance in elements, clamped so that kernels can go on in 32 bits. No span is this long.
__device__ inline int near_distance(int64_t distance) {
  constexpr int kFar = 1 << 30;
  return distance < -kFar ? -kFar : static_cast<int>(distance < kFar ? distance : kFar);
}

// A row as seen from one of its elements, which has the index 0 here. The indices [begin, end) lie
// inside the row. 64-bit indices would take twice the registers and instructions.
template <class T>
struct Window {
  T* data;
  int64_t stride;
  int begin;
  int end;

  __device__ bool holds(int index) const { return index >= begin && index < end; }
  __device__ bool holds_run(int from, int to) const {
    return stride == 1 && from >= begin && to <= end;
  }
  // How many bytes element 0 lies past a multiple of kPackBytes.
  __device__ int misalignment() const {
    return static_cast<int>(reinterpret_cast<uintptr_t>(data) % kPackBytes);
  }
};

template <class T>
struct Row {
  T* data;
  int64_t stride;
  int64_t size;

  // A single element may have any stride, and multiplying that could overflow.
  template <class Void>
  static __device__ Row of(const AxisTensor<Void>& tensor, int64_t offset, int64_t size) {
    return {static_cast<T*>(tensor.data) + offset, size > 1 ? tensor.stride : 1, size};
  }

  // `origin` may be up to a pack before the row.
  __device__ Window<T> window(int64_t origin) const {
    return {data + origin * stride, stride, near_distance(-origin), near_distance(size - origin)};
  }
};

// The 16 bytes that begin `shift` bytes into `low` and go on into `high`. It selects among
// registers, because an index that is not a constant would move them to local memory.
__device__ inline uint4 splice(const uint4& low, const uint4& high, int shift) {
  unsigned words[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = (shift & 8) != 0 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = (shift & 4) != 0 ? words[i + 1] : words[i];
  const auto word = [&](int i) { return __funnelshift_r(words[i], words[i + 1], 8 * (shift & 3)); };
  return {word(0), word(1), word(2), word(3)};
}

// Loads one pack an element at a time.
template <class T>
__device__ uint4 gather_pack(const Window<const T>& row, int first, T padding) {
  Pack<T> pack = repeated_pack(padding);
  if (first >= row.end) return bits_as<uint4>(pack);
#pragma unroll
  for (int j = 0; j < kPack<T>; ++j) {
    if (row.holds(first + j)) pack.of[j] = row.data[(first + j) * row.stride];
  }
  return bits_as<uint4>(pack);
}

// Loads the packs that begin at first, first + step, ... All loads are issued before any is used.
// `first` and `step` are whole packs, and elements outside the row become `padding`.
template <class T, int kCount>
__device__ void load_packs(const Window<const T>& row, int first, int step, T padding,
                           Pack<T> (&packs)[kCount]) {
  const int shift = row.misalignment();
  const int margin = shift == 0 ? 0 : kPack<T>;
  const auto* aligned =
      reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(row.data + first) - shift);
  const int stride = step / kPack<T>;
  // Both paths give 32-bit words. If they gave half-precision elements, the compiler would repack
  // each one where the paths meet.
  uint4 bits[kCount];
  if (row.holds_run(first - margin, first + (kCount - 1) * step + kPack<T> + margin)) {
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
      const int begin = first + k * step;
      if (kCount > 1 && shift == 0 && row.holds_run(begin, begin + kPack<T>)) {
        bits[k] = aligned[k * stride];
      } else {
        bits[k] = gather_pack(row, begin, padding);
      }
    }
  }
#pragma unroll
  for (int k = 0; k < kCount; ++k) packs[k] = bits_as<Pack<T>>(bits[k]);
}

// The elements [origin, origin + length) of a row.
struct Span {
  int64_t origin;
  int length;
};

// Span number `index` of a row of `size` elements, moved down by less than a pack so that the packs
// of `out` are aligned, as store_pack needs. The last span extends to the row's end.
template <class T>
__device__ Span aligned_span(const Row<T>& out, int64_t size, int64_t length, int64_t index) {
  const int shift = out.stride == 1 ? out.window(0).misalignment() / int{sizeof(T)} : 0;
  const int64_t left = size - index * length;
  return {index * length - shift, static_cast<int>(left > length ? length : left + shift)};
}

// Elements outside the row are dropped.
template <class T>
__device__ void store_pack(const Window<T>& row, int first, const Pack<T>& pack) {
  if (row.holds_run(first, first + kPack<T>)) {
    // A streaming store, so that results do not evict rows from the L2 cache before a second read.
    return __stcs(reinterpret_cast<uint4*>(row.data + first), bits_as<uint4>(pack));
  }
#pragma unroll
  for (int j = 0; j < kPack<T>; ++j) {
    if (row.holds(first + j)) row.data[(first + j) * row.stride] = pack.of[j];
  }
}

// Loads kPack<T> elements of a row whose float dtype is known only at run time. Those outside the
// row are 0.
template <class T, class Real>
__device__ void load_numbers(const AxisTensor<const void>& tensor, int64_t offset, int64_t size,
                             int64_t first, Real (&numbers)[kPack<T>]) {
  visit_float(tensor.dtype, [&](auto type) {
    using Stored = decltype(type);
    // A wider type takes several packs; a narrower one fills part of one.
    Pack<Stored> packs[(kPack<T> + kPack<Stored> - 1) / kPack<Stored>];
    load_packs(Row<const Stored>::of(tensor, offset, size).window(first), 0, kPack<Stored>,
               Stored{}, packs);
    RealOf<Stored> wide[kPack<Stored>];
#pragma unroll
    for (int j = 0; j < kPack<T>; ++j) {
      if (j % kPack<Stored> == 0) widen_pack(packs[j / kPack<Stored>], wide);
      numbers[j] = static_cast<Real>(wide[j % kPack<Stored>]);
    }
  });
}

}  // namespace logitkit::cuda
