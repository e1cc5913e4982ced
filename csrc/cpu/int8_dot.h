// The sum of four int8 products per 32-bit lane, for this translation unit's instruction set. It is
// exact on all of them, provided that no weight is -128.
#pragma once

#include "cpu/simd.h"

#ifdef __ARM_NEON
#include <arm_neon.h>
#endif

namespace lcsdk::cpu::LCSDK_VARIANT {

using Int32Vector = Vector<int32_t>;

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr int min_activation = 0;  // VNNI multiplies unsigned by signed bytes
#else
constexpr int min_activation = -128;
#endif

LCSDK_INLINE Int32Vector add_dot_products(Int32Vector sums, Int32Vector activations,
                                          Int32Vector weights) {
#if defined(__AVX512VNNI__)
  // With the intrinsic, GCC 12 copies each accumulator and spills the copies.
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(activations), "v"(weights));
  return sums;
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(activations), "xm"(weights));
  return sums;
#elif defined(__AVX2__)
  // Moving the activations' signs to the weights keeps the 16-bit pair sums from saturating.
  const __m256i a = __m256i(activations);
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(__m256i(weights), a));
  return sums + Int32Vector(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#elif defined(__ARM_FEATURE_DOTPROD)
  return Int32Vector(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(activations)));
#else
  using Int16Vector = Vector<int16_t>;
  const auto get_even = [](Int32Vector bytes) {
    return Int16Vector(Vector<uint16_t>(bytes) << 8) >> 8;
  };
  const auto get_odd = [](Int32Vector bytes) { return Int16Vector(bytes) >> 8; };
  const Int16Vector pairs =
      get_even(activations) * get_even(weights) + get_odd(activations) * get_odd(weights);
#if defined(__ARM_NEON)
  return Int32Vector(vpadalq_s16(int32x4_t(sums), int16x8_t(pairs)));
#elif defined(__SSE2__)
  return sums + Int32Vector(_mm_madd_epi16(__m128i(pairs), _mm_set1_epi16(1)));
#else
  return sums + (Int32Vector(WordVector(pairs) << 16) >> 16) + (Int32Vector(pairs) >> 16);
#endif
#endif
}

}  // namespace lcsdk::cpu::LCSDK_VARIANT
