// The start of the Metal source. cmake/Metal.cmake joins this folder's files and the shared rules
// into the one string that a host compiles, so none of them includes another.
//
// The language is C++14 with plain structs and free functions, because Metal 4.1 changed the
// address space of `this`. Every pointer and reference names its address space.
#include <metal_stdlib>

// Fast math, which is Metal's default, assumes that there is no NaN and no infinity. Launchers
// turn it off, and from Metal 3.2 the source can insist.
#if __METAL_VERSION__ >= 320
#pragma METAL fp math_mode(safe)
#pragma METAL fp contract(off)
#endif

// What core/portable.h gives the shared rules elsewhere.
#define LK_HOST_DEVICE inline
#define LK_SETTINGS constant
#define LK_LOCAL thread const
