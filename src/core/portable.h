// Marks for code that both the host compiler and nvcc compile.
#pragma once

#ifdef __CUDACC__
#define LK_HOST_DEVICE __host__ __device__ __forceinline__
#else
// Forced, so that a rule becomes part of its SIMD target's loop and is vectorised with it.
#define LK_HOST_DEVICE inline __attribute__((always_inline))
#endif
