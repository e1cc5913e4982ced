// The local response normalization kernel for one instruction set.
#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace lcsdk::cpu::LCSDK_VARIANT {
namespace {

// Pixels whose squares are written before any is read back: an unaligned load of what has only
// just been stored would stall.
constexpr int tile_size = 4;
constexpr int pitch = LrnParameters::max_channel_count + LrnParameters::max_size + 1;

// A float's bits approximate its logarithm, so scaling them gives x^-1/4 within 4%. Three Newton
// iterations reach float precision, and cost less than two square roots and a division.
LCSDK_INLINE FloatVector compute_inverse_fourth_root(FloatVector x) {
  FloatVector y = bit_cast<FloatVector>(0x4f58cae4u - (bit_cast<WordVector>(x) >> 2));
  for (int step = 0; step < 3; ++step) y *= 1.25f - (0.25f * x) * ((y * y) * (y * y));
  return y;
}

}  // namespace

void normalize_pixels(const LrnParameters& lrn, const float* input, int64_t pixel_count,
                      float* output) {
  const int channel_count = lrn.channel_count, size = lrn.size;
  const float gain = lrn.alpha / float(size), bias = lrn.bias;
  float squares[tile_size][pitch] = {};
  for (; pixel_count > 0; pixel_count -= tile_size, input += tile_size * channel_count,
                          output += tile_size * channel_count) {
    const int count = int(select_min<int64_t>(tile_size, pixel_count));
    for (int p = 0; p < count; ++p) {
      for (int offset = 0; offset < channel_count; offset += lane_count) {
        const int c = select_min(offset, channel_count - lane_count);
        const FloatVector x = load<FloatVector>(input + p * channel_count + c);
        store(squares[p] + (size - 1) / 2 + c, x * x);
      }
    }
    for (int offset = 0; offset < channel_count; offset += lane_count) {
      const int c = select_min(offset, channel_count - lane_count);
      FloatVector energy[tile_size] = {};
      for (int k = 0; k < size; ++k) {
#pragma GCC unroll 4
        for (int p = 0; p < tile_size; ++p) energy[p] += load<FloatVector>(squares[p] + c + k);
      }
#pragma GCC unroll 4
      for (int p = 0; p < tile_size; ++p)
        energy[p] = compute_inverse_fourth_root(energy[p] * gain + bias);
#pragma GCC unroll 4
      for (int p = 0; p < tile_size; ++p) {
        if (p >= count) break;
        const FloatVector x = load<FloatVector>(input + p * channel_count + c), root = energy[p];
        store(output + p * channel_count + c, (x * root) * (root * root));
      }
    }
  }
}

}  // namespace lcsdk::cpu::LCSDK_VARIANT
