// Replaces CUDA's header.
#pragma once

#include "cpu/half.h"

using __half = lcsdk::cpu::Float16;

inline float __half2float(__half value) { return lcsdk::cpu::convert_from_float16(value); }
inline __half __float2half_rn(float value) { return lcsdk::cpu::convert_to_float16(value); }
