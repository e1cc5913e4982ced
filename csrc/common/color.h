// Color arithmetic for the CPU and CUDA kernels. V is a scalar or a vector of floats.
#pragma once

#include "common/portable.h"
#include "lcsdk/preprocess.h"

namespace lcsdk {

template <class V>
struct Color {
  V red, green, blue;
};

template <class V>
LCSDK_INLINE V clip_to_uint8(V value) {
  const V zero{};
  return select_min(select_max(value, zero), zero + 255);
}

// Rounds to an integer from 0 to 255. Adding 2^23 shifts the fraction out of the mantissa.
template <class V>
LCSDK_INLINE V round_to_uint8(V value) {
  return (clip_to_uint8(value) + 8388608.0f) - 8388608.0f;
}

// Returns input channel `channel` of a model whose channels are in `order`.
template <class V>
LCSDK_INLINE V get_model_channel(const Color<V>& color, Order order, int channel) {
  if (order == Order::gray) {
    // A bicubic filter overshoots.
    return round_to_uint8(0.299f * clip_to_uint8(color.red) + 0.587f * clip_to_uint8(color.green) +
                          0.114f * clip_to_uint8(color.blue));
  }
  const bool red = (channel == 0) == (order == Order::rgb);
  return round_to_uint8(channel == 1 ? color.green : red ? color.red : color.blue);
}

// Returns the channel indices of red, green and blue within a pixel. Not for YUV formats.
LCSDK_INLINE Color<int> get_channel_offsets(Pixels pixels) {
  if (pixels == Pixels::gray) return {0, 0, 0};
  if (pixels == Pixels::bgr || pixels == Pixels::bgra) return {2, 1, 0};
  return {0, 1, 2};
}

LCSDK_INLINE const uint8_t* get_sample_address(const Plane& plane, int x, int y) {
  return plane.data + (y * plane.row_stride + x * plane.pixel_stride);
}

// A model's input is pixel_value * gain + offset.
struct Normalizer {
  float gain, offset;
};

LCSDK_INLINE Normalizer get_normalizer(const Recipe& recipe, int channel) {
  const float deviation = recipe.deviation[channel];
  return {recipe.scale / deviation, -recipe.mean[channel] / deviation};
}

}  // namespace lcsdk
