// float16 conversions. Some supported compilers lack the type, so these use branch-free bit
// operations, which vectorize.
#pragma once

#include <math.h>

#include <cstdint>

#include "common/portable.h"

namespace lcsdk::cpu {

struct Float16 {
  uint16_t bits;
};

LCSDK_INLINE float convert_from_float16(Float16 value) {
  const uint32_t magnitude = value.bits & 0x7fffu, sign = uint32_t(value.bits & 0x8000u) << 16;
  const uint32_t subnormal = bit_cast<uint32_t>(float(int32_t(magnitude)) * 0x1p-24f);
  const uint32_t rebias = magnitude >= 0x7c00u ? 224u << 23 : 112u << 23;
  const uint32_t is_subnormal = -uint32_t(magnitude < 0x400u);
  return bit_cast<float>(sign | (subnormal & is_subnormal) |
                         (((magnitude << 13) + rebias) & ~is_subnormal));
}

// Rounds to nearest, ties to even. Not for NaN: a NaN becomes an infinity.
LCSDK_INLINE Float16 convert_to_float16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffffu;
  // Floats near 0.5 are 2^-24 apart, as subnormal float16 values are.
  const uint32_t subnormal = bit_cast<uint32_t>(fabsf(value) + 0.5f) - bit_cast<uint32_t>(0.5f);
  const uint32_t normal = (magnitude - (112u << 23) + 0xfffu + ((magnitude >> 13) & 1)) >> 13;
  const uint32_t is_subnormal = -uint32_t(magnitude < (113u << 23));
  const uint32_t rounded =
      (subnormal & is_subnormal) | (select_min(normal, 0x7c00u) & ~is_subnormal);
  return {uint16_t(((bits >> 16) & 0x8000u) | rounded)};
}

}  // namespace lcsdk::cpu
