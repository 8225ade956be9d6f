// A span of a row, copied into shared memory so that a warp can read it twice and fetch it once.
#pragma once

#include <cstdint>

#include "backends/cuda/pack.cuh"
#include "backends/cuda/spans.cuh"

namespace logitkit::cuda {

// The copy keeps the row's alignment, so it is made of whole packs of memory. It has one pack
// before the span and two after it, because a reader's packs may be aligned to another tensor.
inline constexpr int kStagedPacks = Spans::kDensePacks + 3;

// From sm_80 on the copy passes through no register, so all of a span's loads are in flight at
// once.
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

template <class T>
struct StagedSpan {
  uint4* packs;
  int64_t origin;  // The index in the row of the copy's first element.
  int64_t size;    // Of the row.

  // A whole warp calls it, and then `wait`. The row's stride is 1. What lies outside the row is not
  // read, and becomes `padding`.
  __device__ void start(const Row<const T>& row, int64_t begin, int lane, T padding) {
    origin = begin - row.misalignment(begin) / static_cast<int>(sizeof(T)) - kPack<T>;
    size = row.size;
    const int first_whole = origin >= 0 ? 0 : (origin >= -kPack<T> ? 1 : 2);
    const int64_t room = (size - origin) / kPack<T>;
    const int end_whole = static_cast<int>(room < kStagedPacks ? room : kStagedPacks);
    const auto* from = reinterpret_cast<const uint4*>(row.data + origin);
    // The bulk begins at the span's own first pack, which is aligned to a cache line if the row is.
#pragma unroll 4
    for (int i = 1 + lane; i < end_whole; i += kWarp) {
      if (i >= first_whole) start_copy(packs + i, from + i);
    }
    if (lane == 0 && first_whole == 0) start_copy(packs, from);
    // The two packs at each end of the row go an element at a time.
    const int place = lane % (2 * kPack<T>);
    const bool at_start = lane < 2 * kPack<T>;
    const int element = (at_start ? 0 : end_whole * kPack<T>)+place;
    if (lane < 4 * kPack<T> && element < (at_start ? first_whole : kStagedPacks) * kPack<T>) {
      const int64_t index = origin + element;
      reinterpret_cast<T*>(packs)[element] = index >= 0 && index < size ? row.data[index] : padding;
    }
  }

  __device__ void wait() const {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncwarp();
  }
};

// As for a row in global memory, but a pack that begins past the row's end is left as it is.
template <class T, int kCount>
__device__ void load_packs(const StagedSpan<T>& span, int64_t first, int step, T /*padding*/,
                           Pack<T> (&packs)[kCount]) {
  const auto byte = static_cast<int>((first - span.origin) * sizeof(T));
  const int shift = byte % kPackBytes;
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    if (first + k * step >= span.size) break;
    const uint4* at = span.packs + (byte / kPackBytes + k * (step / kPack<T>));
    packs[k] = bits_as<Pack<T>>(shift == 0 ? at[0] : splice(at[0], at[1], shift));
  }
}

}  // namespace logitkit::cuda
