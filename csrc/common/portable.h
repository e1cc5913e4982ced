// Inlining macros and helpers shared by the CUDA kernels and every CPU variant.
#pragma once

// Always inlined: the linker must never substitute a copy compiled for another instruction set.
#ifdef __CUDACC__
#define LCSDK_INLINE __host__ __device__ __forceinline__
#define LCSDK_KERNEL_INLINE __device__ __forceinline__
#else
#define LCSDK_INLINE inline __attribute__((always_inline))
// Only for static functions and templates over a variant's own types, which no two variants share.
// So a sanitizer build may define it as `inline`, to compile four times faster.
#ifndef LCSDK_KERNEL_INLINE
#define LCSDK_KERNEL_INLINE LCSDK_INLINE
#endif
#endif

namespace lcsdk {

template <class To, class From>
LCSDK_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

// For scalars or vectors. Both return `a` if either argument is NaN.
template <class T>
LCSDK_INLINE T select_max(T a, T b) {
  return b > a ? b : a;
}

template <class T>
LCSDK_INLINE T select_min(T a, T b) {
  return b < a ? b : a;
}

}  // namespace lcsdk
