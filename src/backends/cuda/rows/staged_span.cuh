// A warp copies its span of a row into shared memory, to read it twice but fetch it only once.
#pragma once

#include <cstdint>

#include "backends/cuda/pack.cuh"
#include "backends/cuda/rows/spans.cuh"

namespace logitkit::cuda {

// The copy is made of whole, aligned packs of memory. It has one more before the span and two more
// after it, because the second read is aligned to the output and not to this row.
inline constexpr int kStagedPacks = Spans::kSpanPacks + 3;

// From sm_80 on the copy passes through no register, so the whole span is in flight at once.
__device__ inline void start_copy(uint4* shared, const uint4* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(
                   static_cast<unsigned>(__cvta_generic_to_shared(shared))),
               "l"(global)
               : "memory");
#else
  *shared = *global;
#endif
}

// The whole warp calls it, to copy the span of a row of stride 1 that begins at index `begin`.
// Elements outside the row become `padding`. Returns the index of the copy's first element.
template <class T>
__device__ int start_span_copy(uint4* packs, const Row<const T>& row, int begin, T padding) {
  const int lane = warp_lane();
  const auto size = static_cast<int>(row.size);  // Only rows that fit in a cluster are staged.
  const int origin = begin - row.window(0).misalignment() / int{sizeof(T)} - kPack<T>;
  // The packs [first_whole, end_whole) lie entirely inside the row.
  const int first_whole = origin >= 0 ? 0 : (origin >= -kPack<T> ? 1 : 2);
  const int room = (size - origin) / kPack<T>;
  const int end_whole = room < kStagedPacks ? room : kStagedPacks;
  const auto* from = reinterpret_cast<const uint4*>(row.data + origin);
  // Lane 0 starts at pack 1, the span's own first, which begins a cache line if the row does.
#pragma unroll 4
  for (int i = 1 + lane; i < end_whole; i += kWarp) {
    if (i >= first_whole) start_copy(packs + i, from + i);
  }
  if (lane == 0 && first_whole == 0) start_copy(packs, from);
  // The two packs at each end of the row are copied an element at a time.
  const bool at_start = lane < 2 * kPack<T>;
  const int place = lane % (2 * kPack<T>);
  const int element = at_start ? place : end_whole * kPack<T> + place;
  if (lane < 4 * kPack<T> && element < (at_start ? first_whole : kStagedPacks) * kPack<T>) {
    const int index = origin + element;
    reinterpret_cast<T*>(packs)[element] = index >= 0 && index < size ? row.data[index] : padding;
  }
  return origin;
}

__device__ inline void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncwarp();
}

// The counterpart of both Row and Window.
template <class T>
struct StagedRow {
  const uint4* packs;
  int origin;  // The index of the copy's first element.

  __device__ StagedRow window(int64_t at) const { return {packs, origin - static_cast<int>(at)}; }
};

// As for a Window, except that a pack that begins past the row's end has arbitrary contents.
template <class T, int kCount>
__device__ void load_packs(const StagedRow<T>& span, int first, int step, T /*padding*/,
                           Pack<T> (&packs)[kCount]) {
  const unsigned first_byte = -span.origin * int{sizeof(T)};
  const auto shift = static_cast<int>(first_byte % kPackBytes);
  const uint4* at[kCount];
  uint4 bits[kCount];
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    const unsigned index =
        first_byte / kPackBytes + static_cast<unsigned>(first + k * step) / kPack<T>;
    at[k] = span.packs + (k == 0 || index < kStagedPacks - 1 ? index : 0);
    bits[k] = at[k][0];
  }
  if (shift != 0) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) bits[k] = splice(bits[k], at[k][1], shift);
  }
#pragma unroll
  for (int k = 0; k < kCount; ++k) packs[k] = bits_as<Pack<T>>(bits[k]);
}

}  // namespace logitkit::cuda
