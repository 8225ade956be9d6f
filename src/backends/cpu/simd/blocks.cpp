// The conversions of blocks-inl.h, which the kernels of the same SIMD target call directly.
#include <algorithm>

#include "backends/cpu/simd/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/simd/blocks.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {
namespace {

// Strided halves are moved as they are, this many at a time, and converted on vectors.
constexpr int64_t kPacked = 256;

template <class In, class Out>
HWY_NOINLINE void convert_dense(const In* in, Out* out, int64_t count, bool stream) {
  map_elements(in, out, count, stream, Unchanged());
}

template <class In, class Out>
HWY_INLINE void convert_singly(const In* in, int64_t in_stride, Out* out, int64_t out_stride,
                               int64_t count) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    if constexpr (std::is_same_v<In, Out>) {
      out[i * out_stride] = in[i * in_stride];
    } else {
      out[i * out_stride] = narrow<Out>(widen(in[i * in_stride]));
    }
  }
}

}  // namespace

template <class Real>
void copy_to_buffer(const InStrip& from, int64_t count, Real* buffer) {
  visit_float(from.dtype, [&](auto type) HWY_ATTR {
    using T = decltype(type);
    const T* in = from.as<T>();
    if constexpr (std::is_same_v<RealOf<T>, Real>) {
      const bool fills_vectors = count >= kLanes<Real>;
      if (fills_vectors && from.stride == 1) return convert_dense(in, buffer, count, false);
      if (fills_vectors && sizeof(T) == 2) {
        T packed[kPacked];
        for (int64_t i = 0; i < count; i += kPacked) {
          const int64_t length = std::min(kPacked, count - i);
          convert_singly(in + i * from.stride, from.stride, packed, 1, length);
          convert_dense(packed, buffer + i, length, false);
        }
        return;
      }
    }
    convert_singly(in, from.stride, buffer, 1, count);
  });
}

template <class Real>
void store_block(const Real* buffer, int64_t count, const OutStrip& to, bool stream) {
  visit_float(to.dtype, [&](auto type) HWY_ATTR {
    using T = decltype(type);
    T* out = to.as<T>();
    if constexpr (std::is_same_v<RealOf<T>, Real>) {
      const bool fills_vectors = count >= kLanes<Real>;
      if (fills_vectors && to.stride == 1) return convert_dense(buffer, out, count, stream);
      if (fills_vectors && sizeof(T) == 2) {
        T packed[kPacked];
        for (int64_t i = 0; i < count; i += kPacked) {
          const int64_t length = std::min(kPacked, count - i);
          convert_dense(buffer + i, packed, length, false);
          convert_singly(packed, 1, out + i * to.stride, to.stride, length);
        }
        return;
      }
    }
    convert_singly(buffer, 1, out, to.stride, count);
  });
}

template void copy_to_buffer(const InStrip&, int64_t, float*);
template void copy_to_buffer(const InStrip&, int64_t, double*);
template void store_block(const float*, int64_t, const OutStrip&, bool);
template void store_block(const double*, int64_t, const OutStrip&, bool);

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
