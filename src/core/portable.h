// Attributes for code that both the host compiler and nvcc compile.
#pragma once

#ifdef __CUDACC__
#define LK_HOST_DEVICE __host__ __device__ __forceinline__
#else
// Inlining is forced, so that a rule is compiled for the SIMD target of the loop that calls it.
#define LK_HOST_DEVICE inline __attribute__((always_inline))
#endif

// Before the type of a reference in the rules that Metal compiles too, where they name an address
// space: that of a kernel's arguments, and that of a thread's variables.
#define LK_SETTINGS const
#define LK_LOCAL const

// Before a loop that runs once or twice, and that nvcc would unroll at the cost of registers.
#ifdef __CUDA_ARCH__
#define LK_DEVICE_NO_UNROLL _Pragma("unroll 1")
#else
#define LK_DEVICE_NO_UNROLL
#endif
