// Moves runs of elements between tensors of any float dtype and stride, and dense buffers of float
// or double. Kernels work on the buffers, so they are compiled once, not once for each dtype.
#if defined(LOGITKIT_CPU_SIMD_BLOCKS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef LOGITKIT_CPU_SIMD_BLOCKS_INL_H_
#undef LOGITKIT_CPU_SIMD_BLOCKS_INL_H_
#else
#define LOGITKIT_CPU_SIMD_BLOCKS_INL_H_
#endif

#include <algorithm>
#include <cstring>

#include "backends/cpu/simd/vectors-inl.h"
#include "core/dtype.h"

HWY_BEFORE_NAMESPACE();
namespace logitkit::cpu::HWY_NAMESPACE {

// Elements of one tensor that lie `stride` apart, from element `offset` on.
template <class Void>
struct Strip {
  Void* data;
  DType dtype;
  int64_t offset;
  int64_t stride;

  template <class T>
  auto* as() const {
    return static_cast<std::conditional_t<std::is_const_v<Void>, const T, T>*>(data) + offset;
  }
  template <class T>
  bool is_dense() const {
    return dtype == dtype_of<T>() && stride == 1;
  }
  // For a float dtype.
  int64_t element_size() const {
    return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
  }
  Void* address() const {
    return static_cast<std::conditional_t<std::is_const_v<Void>, const char, char>*>(data) +
           offset * element_size();
  }
  int64_t elements_to_cache_line() const {
    return static_cast<int64_t>(-reinterpret_cast<uintptr_t>(address()) % kCacheLine) >>
           __builtin_ctzll(element_size());
  }
  Strip from(int64_t index) const { return {data, dtype, offset + index * stride, stride}; }
};

using InStrip = Strip<const void>;
using OutStrip = Strip<void>;

// Far enough ahead to cover the latency of memory, and near enough to stay in the L1 cache.
inline constexpr int64_t kPrefetchBytes = 4096;

// Streaming writes past the cache, and saves reading the lines first. It pays only for long runs of
// an output that is too large to stay in the cache for its reader.
inline constexpr int64_t kShortestStreamedBytes = 512;
inline constexpr int64_t kSmallestStreamedOutput = int64_t{16} << 20;

// Writes `count` elements, at least one vector. `produce(i)` returns the vector that begins at i.
// Unless the call streams, it may read what `out` held there. kMayFlush is as in store_pair.
template <bool kMayFlush = false, class Out, class Produce>
HWY_INLINE void write_elements(Out* out, int64_t count, bool stream, const Produce& produce) {
  constexpr int64_t kN = kLanes<RealOf<Out>>;
  constexpr int64_t kLine = kCacheLine / sizeof(Out);
  // The last vector overlaps the one before, so it is read before that is written.
  const auto last = produce(count - kN);
  int64_t i = 0;
  int64_t end = count - 2 * kN + 1;
  stream = stream && count * int64_t{sizeof(Out)} >= kShortestStreamedBytes;
  if (stream) {
    // An ordinary store into a line that is streamed would fetch it after all, so the elements
    // before the first whole line go through a buffer.
    Out head[kLine];
    const auto head_count =
        static_cast<int64_t>(-reinterpret_cast<uintptr_t>(out) % kCacheLine / sizeof(Out));
#pragma GCC unroll 1
    for (; i < head_count; i += kN) store(produce(i), head + i);
    if (head_count > 0) std::memcpy(out, head, head_count * sizeof(Out));
    i = head_count;
    end = count - (count - i) % std::max(kLine, 2 * kN);
  }
  for (; i < end; i += 2 * kN) {
    store_pair<kMayFlush>({produce(i), produce(i + kN)}, out + i, stream);
  }
  const int64_t streamed_to = stream ? i : 0;
#pragma GCC unroll 1
  for (; i + kN <= count; i += kN) store(produce(i), out + i);
  if (i == count) return;
  if (count - kN >= streamed_to) return store(last, out + count - kN);
  Out tail[kN];
  store(last, tail);
  std::memcpy(out + i, tail + kN - (count - i), (count - i) * sizeof(Out));
}

template <class Out>
HWY_NOINLINE void fill_elements(Out* out, int64_t count, RealOf<Out> value, bool stream) {
  write_elements(out, count, stream, [=](int64_t) HWY_ATTR { return splat(value); });
}

// out[i] = map(in[i]), where `map` takes and returns a vector and treats all lanes alike.
template <class In, class Out, class Map>
HWY_INLINE void map_elements(const In* in, Out* out, int64_t count, bool stream, const Map& map) {
  constexpr int64_t kN = kLanes<RealOf<In>>;
  if (count >= kN) {
    return write_elements(out, count, stream,
                          [&](int64_t i) HWY_ATTR { return map(load(in + i)); });
  }
  In padded_in[kN] = {};
  Out padded_out[kN];
  std::copy_n(in, count, padded_in);
  store(map(load(padded_in)), padded_out);
  std::copy_n(padded_out, count, out);
}

struct Unchanged {
  template <class V>
  HWY_INLINE V operator()(V v) const {
    return v;
  }
};

// The two below are compiled once, in blocks.cpp, for float and double.
template <class Real>
void copy_to_buffer(const InStrip& from, int64_t count, Real* buffer);
template <class Real>
void store_block(const Real* buffer, int64_t count, const OutStrip& to, bool stream = false);

// The elements as a dense array: where they lie if they already are one, otherwise in `buffer`.
template <class Real>
HWY_INLINE const Real* load_block(const InStrip& from, int64_t count, Real* buffer) {
  if (from.is_dense<Real>()) return from.as<Real>();
  copy_to_buffer(from, count, buffer);
  return buffer;
}

// visit_float for the types whose arithmetic is done in Real.
template <class Real, class Visitor>
HWY_INLINE void visit_stored_as(DType dtype, const Visitor& visit) {
  visit_float(dtype, [&](auto type) HWY_ATTR {
    if constexpr (std::is_same_v<RealOf<decltype(type)>, Real>) visit(type);
  });
}

}  // namespace logitkit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
