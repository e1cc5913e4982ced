// exp(x) for vectors with x <= 0. NaN stays NaN.
#pragma once

#include <math.h>

#include "cpu/simd.h"

namespace lcsdk::cpu::LCSDK_VARIANT {

constexpr double get_taylor_coefficient(int n) {
  return n == 0 ? 1 : get_taylor_coefficient(n - 1) * M_LN2 / n;
}

// 2^x for |x| <= 0.5, as a Taylor series to the precision of V's elements. Taking its terms in
// pairs halves the chain of dependent multiplications.
template <class V, int N = 0>
LCSDK_INLINE V evaluate_exp2_series(V x) {
  using E = Element<V>;
  constexpr int degree = sizeof(E) == 4 ? 6 : 12;
  constexpr E even = E(get_taylor_coefficient(N)), odd = E(get_taylor_coefficient(N + 1));
  if constexpr (N == degree) {
    return splat<V>(even);
  } else {
    return evaluate_exp2_series<V, N + 2>(x) * (x * x) + (odd * x + even);
  }
}

template <class V>
LCSDK_INLINE V compute_exp(V x) {
  using E = Element<V>;
  using Bits = Vector<std::conditional_t<sizeof(E) == 4, uint32_t, uint64_t>, lane_count_of<V>>;
  constexpr int fraction_bits = sizeof(E) == 4 ? 23 : 52, bias = sizeof(E) == 4 ? 127 : 1023;
  // Adding this rounds to an integer and leaves the biased exponent in the lowest bits. At the
  // floor that exponent is 0, which makes the result exactly 0.
  constexpr E rounder = E(int64_t(1) << fraction_bits) + bias;
  const V clamped = select_max(x, splat<V>(-bias * M_LN2));
  const V integer_part = clamped * E(M_LOG2E) + rounder;
  return evaluate_exp2_series(clamped * E(M_LOG2E) + (rounder - integer_part)) *
         bit_cast<V>(bit_cast<Bits>(integer_part) << fraction_bits);
}

#ifdef __AVX512F__
// AVX-512 can split off a power's fraction and apply its integer part in one instruction each.
LCSDK_INLINE FloatVector compute_exp(FloatVector x) {
  // The floor keeps results normal: subnormal ones are slow.
  const FloatVector power = select_max(x * float(M_LOG2E), splat<FloatVector>(-125));
  const FloatVector f =
      _mm512_maskz_reduce_ps(0xffff, power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  // 2^f on [0, 1), interpolated at Chebyshev's nodes: within 2e-7.
  const FloatVector high = (0.00189375406f * f + 0.00894959042f) * f + 0.0558603371f;
  const FloatVector series = ((high * f + 0.240141818f) * f + 0.69315449f) * f + 0.999999898f;
  return _mm512_maskz_scalef_ps(0xffff, series, power);
}
#endif

struct Exponential {
  template <class V>
  static LCSDK_INLINE V exp(V x) {
    return compute_exp(x);
  }
};

}  // namespace lcsdk::cpu::LCSDK_VARIANT
