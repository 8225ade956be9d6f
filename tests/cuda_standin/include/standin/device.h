// What kernels see: built-in variables, barriers, warp operations and atomics.
// Names and signatures are CUDA's, reserved identifiers included.
// NOLINTBEGIN
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
// All blocks share one static variable. That works because a block runs alone until it ends or
// meets its cluster's barrier. The variable starts with what the previous block left in it. Only
// dynamic shared memory is private to a block.
#define __shared__ static

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

// Aligned as on a GPU, so that UBSan finds a load that would fault there.
struct __attribute__((may_alias, aligned(16))) uint4 {
  unsigned x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace standin {

struct Exchanged {
  uint64_t value;   // Posted by the source lane.
  unsigned ballot;  // The lanes that posted a value other than 0.
};

// Waits for the lanes in `mask`.
Exchanged exchange(unsigned mask, uint64_t value, unsigned source_lane);
void block_barrier();
void cluster_barrier();
extern unsigned cluster_blocks;
uint4* dynamic_shared();
// Maps an address in this block's dynamic shared memory to the same offset in block `rank`'s.
void* in_block(const void* own, unsigned rank);

inline unsigned lane() { return threadIdx.x % 32; }

template <class T>
T shuffle(unsigned mask, T value, unsigned source_lane) {
  static_assert(std::is_arithmetic_v<T>);
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = exchange(mask, bits, source_lane).value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Threads switch only at barriers and warp operations, so plain code is atomic.
template <class T, class Update>
T atomic(T* address, const Update& update) {
  static_assert(std::is_integral_v<T>, "floating-point atomics make results vary from run to run");
  const T old = *address;
  *address = update(old);
  return old;
}

}  // namespace standin

inline void __syncthreads() { standin::block_barrier(); }
inline void __syncwarp(unsigned mask = ~0U) { standin::exchange(mask, 0, standin::lane()); }
inline void __threadfence() {}

inline unsigned __clusterSizeInBlocks() { return standin::cluster_blocks; }
inline unsigned __clusterRelativeBlockRank() { return blockIdx.x % standin::cluster_blocks; }
// Arriving does nothing here: a wait lasts until all threads wait, and so until all have arrived.
inline void __cluster_barrier_arrive() {}
inline void __cluster_barrier_arrive_relaxed() {}
inline void __cluster_barrier_wait() { standin::cluster_barrier(); }
inline void* __cluster_map_shared_rank(const void* own, unsigned rank) {
  return standin::in_block(own, rank);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return standin::exchange(mask, vote != 0, standin::lane()).ballot;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  return standin::shuffle(mask, value, standin::lane() / width * width + (lane & (width - 1)));
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return standin::shuffle(mask, value, standin::lane() ^ distance);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  const unsigned own = standin::lane();
  return standin::shuffle(mask, value, own >= distance ? own - distance : own);
}

template <class T>
T atomicAdd(T* address, std::type_identity_t<T> value) {
  return standin::atomic(address, [&](T old) { return old + value; });
}
template <class T>
T atomicOr(T* address, std::type_identity_t<T> value) {
  return standin::atomic(address, [&](T old) { return old | value; });
}
template <class T>
T atomicMax(T* address, std::type_identity_t<T> value) {
  return standin::atomic(address, [&](T old) { return value > old ? value : old; });
}
template <class T>
T atomicExch(T* address, std::type_identity_t<T> value) {
  return standin::atomic(address, [&](T) { return value; });
}
template <class T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> value) {
  return standin::atomic(address, [&](T old) { return old == expected ? value : old; });
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return static_cast<unsigned>((uint64_t{high} << 32 | low) >> (shift & 31));
}

// The cache hint has no effect here. This is not a template, which would drop uint4's attributes.
inline void __stcs(uint4* address, uint4 value) { *address = value; }
// NOLINTEND
