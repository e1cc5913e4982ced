// Converts rows of YUV frames to planar RGB.
//
// A vector's even and odd pixels are processed apart, so subsampled chroma needs no shuffle.
#pragma once

#include "common/yuv.h"
#include "cpu/fixed_point.h"
#include "cpu/kernels.h"

namespace lcsdk::cpu::LCSDK_VARIANT {

// Each lane holds an 8-bit sample in its high byte.
struct SamplePairs {
  Uint16Vector even, odd;
};

LCSDK_INLINE SamplePairs split_bytes(Uint16Vector bytes) { return {bytes << 8, bytes & 0xff00}; }

struct VectorLanes {
  using Unsigned = Uint16Vector;
  using Signed = Int16Vector;

  static LCSDK_INLINE Unsigned broadcast(float value) { return splat<Unsigned>(value); }

  static LCSDK_INLINE Unsigned multiply_high(Unsigned a, Unsigned b) {
    return LCSDK_VARIANT::multiply_high(a, b);
  }
};

class YuvConverter {
 public:
  LCSDK_INLINE explicit YuvConverter(const YuvCoefficients& k) : formula_(k) {}

  // Stores one vector of bytes per channel, at `destination` plus the channel's offset in `plane`.
  LCSDK_INLINE void convert_vector(SamplePairs y, SamplePairs u, SamplePairs v,
                                   uint8_t* destination, Color<int> plane) const {
    const Color<Int16Vector> even = formula_.convert_samples(y.even, u.even, v.even);
    const Color<Int16Vector> odd = formula_.convert_samples(y.odd, u.odd, v.odd);
    store(destination + plane.red, pack_bytes(even.red, odd.red));
    store(destination + plane.green, pack_bytes(even.green, odd.green));
    store(destination + plane.blue, pack_bytes(even.blue, odd.blue));
  }

 private:
  YuvFormula<VectorLanes> formula_;
};

}  // namespace lcsdk::cpu::LCSDK_VARIANT
