// YUV layouts and their conversion to RGB, for the CPU and CUDA kernels.
#pragma once

#include "common/color.h"

namespace lcsdk {

// Every YUV format as three strided planes. Chroma coordinates are luma's, shifted right.
struct YuvPlanes {
  Plane y, u, v;
  int shift_x, shift_y;
};

LCSDK_INLINE YuvPlanes get_yuv_planes(const Frame& frame) {
  const int64_t row = frame.row_stride, pixel = frame.pixel_stride;
  if (frame.pixels == Pixels::yuyv || frame.pixels == Pixels::uyvy) {
    const bool luma_first = frame.pixels == Pixels::yuyv;
    const uint8_t* u = frame.data + (luma_first ? frame.channel_stride : 0);
    const uint8_t* y = frame.data + (luma_first ? 0 : frame.channel_stride);
    return {{y, row, pixel}, {u, row, 2 * pixel}, {u + pixel, row, 2 * pixel}, 1, 0};
  }
  const Plane y{frame.data, row, pixel};
  if (frame.u.data) return {y, frame.u, frame.v, frame.chroma_shift_x, frame.chroma_shift_y};
  return {y, {frame.chroma, row, 2 * pixel}, {frame.chroma + pixel, row, 2 * pixel}, 1, 1};
}

struct YuvCoefficients {
  float luma_offset, luma_gain, red_from_v, green_from_u, green_from_v, blue_from_u;
};

LCSDK_INLINE YuvCoefficients get_yuv_coefficients(const Frame& frame) {
  if (frame.matrix == ColorMatrix::bt709) {
    return frame.full_range ? YuvCoefficients{0, 1, 1.5748f, 0.1873f, 0.4681f, 1.8556f}
                            : YuvCoefficients{16, 1.1644f, 1.7927f, 0.2132f, 0.5329f, 2.1124f};
  }
  return frame.full_range ? YuvCoefficients{0, 1, 1.402f, 0.3441f, 0.7141f, 1.772f}
                          : YuvCoefficients{16, 1.164f, 1.596f, 0.391f, 0.813f, 2.018f};
}

// Converts in 16-bit fixed point, within 0.1 before rounding, which doubles a CPU's lanes. A GPU
// uses the same arithmetic: rounding a uniform area the other way can move a score by 0.2.
//
// Each source pixel is converted before the resize, because clipping does not commute with it.
// `Lanes` supplies the types Unsigned and Signed, of 16 bits or more, broadcast(float), and
// multiply_high(a, b), which is (a * b) >> 16. An 8-bit sample is passed multiplied by 256.
template <class Lanes>
class YuvFormula {
 public:
  using Unsigned = typename Lanes::Unsigned;
  using Signed = typename Lanes::Signed;

  LCSDK_INLINE explicit YuvFormula(const YuvCoefficients& k)
      : black_(Lanes::broadcast(k.luma_offset * 256)),
        luma_gain_(quantize(k.luma_gain)),
        red_from_v_(quantize(k.red_from_v)),
        green_from_u_(quantize(k.green_from_u)),
        green_from_v_(quantize(k.green_from_v)),
        blue_from_u_(quantize(k.blue_from_u)),
        offset_{} {
    // Black with neutral chroma gives exactly one half, which makes the final shift round.
    const Unsigned neutral = Lanes::broadcast(128 << 8);
    const Unsigned base = (1 << (fraction_bits - 1)) - Lanes::multiply_high(black_, luma_gain_);
    const Color<Unsigned> chroma = compute_chroma_terms(neutral, neutral);
    offset_ = {base - chroma.red, base - chroma.green, base - chroma.blue};
  }

  // The caller clips the result to 0..255.
  LCSDK_INLINE Color<Signed> convert_samples(Unsigned y, Unsigned u, Unsigned v) const {
    const Unsigned luma = Lanes::multiply_high(select_max(y, black_), luma_gain_);
    const Color<Unsigned> chroma = compute_chroma_terms(u, v);
    // Signed additions, which the compiler does not reassociate with the shared chroma terms.
    return {(Signed(luma) + Signed(chroma.red)) >> fraction_bits,
            (Signed(luma) + Signed(chroma.green)) >> fraction_bits,
            (Signed(luma) + Signed(chroma.blue)) >> fraction_bits};
  }

 private:
  static constexpr int fraction_bits = 5;  // unclipped values range from -290 to 550

  static LCSDK_INLINE Unsigned quantize(float coefficient) {
    return Lanes::broadcast(coefficient * (256 << fraction_bits) + 0.5f);
  }

  LCSDK_INLINE Color<Unsigned> compute_chroma_terms(Unsigned u, Unsigned v) const {
    return {offset_.red + Lanes::multiply_high(v, red_from_v_),
            offset_.green - Lanes::multiply_high(u, green_from_u_) -
                Lanes::multiply_high(v, green_from_v_),
            offset_.blue + Lanes::multiply_high(u, blue_from_u_)};
  }

  Unsigned black_, luma_gain_, red_from_v_, green_from_u_, green_from_v_, blue_from_u_;
  Color<Unsigned> offset_;
};

}  // namespace lcsdk
