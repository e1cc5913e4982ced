// 16-bit vector operations that the compilers' vector extensions cannot express efficiently.
#pragma once

#include "cpu/simd.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace lcsdk::cpu::LCSDK_VARIANT {

using Uint16Vector = Vector<uint16_t>;
using Int16Vector = Vector<int16_t>;

// Returns (a * b) >> 16.
LCSDK_INLINE Uint16Vector multiply_high(Uint16Vector a, Uint16Vector b) {
#if defined(__AVX512F__)
  return Uint16Vector(_mm512_mulhi_epu16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Uint16Vector(_mm256_mulhi_epu16(__m256i(a), __m256i(b)));
#elif defined(__SSE2__)
  return Uint16Vector(_mm_mulhi_epu16(__m128i(a), __m128i(b)));
#elif defined(__aarch64__)
  return vuzp2q_u16(vreinterpretq_u16_u32(vmull_u16(vget_low_u16(a), vget_low_u16(b))),
                    vreinterpretq_u16_u32(vmull_high_u16(a, b)));
#else
  using Wide = Vector<uint32_t, lane_count_of<Uint16Vector> >;
  return __builtin_convertvector(
      __builtin_convertvector(a, Wide) * __builtin_convertvector(b, Wide) >> 16, Uint16Vector);
#endif
}

// Clamps both to 0..255, and returns even | odd << 8.
LCSDK_INLINE Uint16Vector pack_bytes(Int16Vector even, Int16Vector odd) {
#if defined(__AVX2__)
  constexpr long long low = 0x0b030a0209010800, high = 0x0f070e060d050c04;
#if defined(__AVX512F__)
  return Uint16Vector(_mm512_shuffle_epi8(_mm512_packus_epi16(__m512i(even), __m512i(odd)),
                                          _mm512_set4_epi64(high, low, high, low)));
#else
  return Uint16Vector(_mm256_shuffle_epi8(_mm256_packus_epi16(__m256i(even), __m256i(odd)),
                                          _mm256_set_epi64x(high, low, high, low)));
#endif
#else
  const auto clamp = [](Int16Vector value) {
    return Uint16Vector(select_min(select_max(value, Int16Vector{}), splat<Int16Vector>(255)));
  };
  return clamp(even) | clamp(odd) << 8;
#endif
}

// Loads half a vector of bytes, one into each lane.
LCSDK_INLINE Uint16Vector load_widened(const uint8_t* source) {
#if defined(__AVX512F__)
  return Uint16Vector(_mm512_cvtepu8_epi16(load<__m256i>(source)));
#elif defined(__AVX2__)
  return Uint16Vector(_mm256_cvtepu8_epi16(load<__m128i>(source)));
#elif defined(__SSE2__)
  return Uint16Vector(_mm_unpacklo_epi8(_mm_set_epi64x(0, load<long long>(source)), __m128i{}));
#elif defined(__aarch64__)
  return vmovl_u8(vld1_u8(source));
#else
  return load_converted<Uint16Vector>(source);
#endif
}

}  // namespace lcsdk::cpu::LCSDK_VARIANT
