// From a camera frame to a model's input: crop, resize, channel order, normalization and layout.
#pragma once

#include <cstdint>

#include "lcsdk/dtype.h"

namespace lcsdk {

constexpr int max_frame_dimension = 65535;
constexpr int max_input_dimension = 4096;

// An image with less contrast than this, in 8-bit pixel values, is blank for every model.
constexpr float default_min_contrast = 2;

// Alpha is ignored. yuyv and uyvy have two channels: luma, and U and V in alternate pixels.
enum class Pixels { bgr, rgb, bgra, rgba, gray, nv12, i420, yuyv, uyvy };
enum class ColorMatrix { bt601, bt709 };

constexpr bool is_yuv(Pixels pixels) { return pixels >= Pixels::nv12; }

// Returns the bytes per pixel of a packed frame's first plane.
constexpr int get_channel_count(Pixels pixels) {
  if (pixels >= Pixels::yuyv) return 2;
  return pixels >= Pixels::gray ? 1 : pixels >= Pixels::bgra ? 4 : 3;
}

// A view of one channel's 8-bit samples. Strides are in bytes and may be negative.
struct Plane {
  const uint8_t* data = nullptr;
  int64_t row_stride = 0, pixel_stride = 1;
};

// A view of 8-bit pixels. Strides are in bytes and may be negative.
struct Frame {
  const uint8_t* data = nullptr;
  Pixels pixels = Pixels::bgr;
  int width = 0, height = 0;
  int64_t row_stride = 0, pixel_stride = 0, channel_stride = 1;
  const uint8_t* chroma = nullptr;  // nv12's UV plane, with the same strides; unused if u is set
  Plane u = {}, v = {};             // chroma of i420 or nv12, with strides of its own
  uint8_t chroma_shift_x = 1, chroma_shift_y = 1;  // of u and v; 0 where they are not subsampled
  bool full_range = false;                         // YUV from 0 to 255, not from 16 to 235
  ColorMatrix matrix = ColorMatrix::bt601;

  // Returns a view of one buffer whose rows start `pitch` bytes apart; 0 means no padding. Chroma
  // planes follow the luma plane, i420's with half its pitch.
  static Frame packed(const uint8_t* data, Pixels pixels, int width, int height, int64_t pitch = 0);

  // Returns a view of separate planes, as decoders deliver them. nv12's UV plane `p` is {p, pitch,
  // 2} and {p + 1, pitch, 2}. With an odd size, the chroma planes' size is rounded up.
  static Frame planar(const Plane& y, const Plane& u, const Plane& v, int width, int height);
};

// The part of a frame to classify, treated as if it were the entire image.
struct Box {
  int left = 0, top = 0, width = 0, height = 0;

  // Returns the box that covers `frame`.
  static Box around(const Frame& frame) { return {0, 0, frame.width, frame.height}; }
};

enum class Fit { crop, stretch, pad };
// antialias, nearest and bicubic are Pillow's BILINEAR, NEAREST and BICUBIC; linear is OpenCV's
// INTER_LINEAR.
enum class Filter { antialias, linear, nearest, bicubic };
enum class Order { rgb, bgr, gray };
enum class Layout { nchw, nhwc };

// Each resized pixel is rounded to an 8-bit value and written as (value * scale - mean) /
// deviation. `mean` and `deviation` follow `order`. Padding has the value 0. uint8 output rounds
// and saturates.
struct Recipe {
  int width = 224, height = 224;
  Fit fit = Fit::stretch;
  double crop_fraction = 1;
  Filter filter = Filter::antialias;
  Order order = Order::rgb;
  float scale = 1;
  float mean[3] = {0, 0, 0};
  float deviation[3] = {1, 1, 1};
  Layout layout = Layout::nchw;
  DType dtype = DType::float32;

  constexpr int get_channel_count() const { return order == Order::gray ? 1 : 3; }
  constexpr int64_t get_byte_count() const {
    return get_element_size(dtype) * width * height * get_channel_count();
  }
};

// Throws std::invalid_argument if a size or crop_fraction is out of range, the chroma planes do not
// match the format, the box is outside the frame, or the dtype is float64. Every launcher calls it.
void check(const Frame& frame, const Box& box, const Recipe& recipe);

namespace cpu {

// Converts a region of a frame to a model input.
//   frame, box  the source pixels
//   recipe      the size, resampling, normalization and layout of the output
//   out         receives recipe.get_byte_count() bytes
//   threads     the maximum thread count; 0 means the available cores
// Returns the contrast: the root mean square distance, in 8-bit pixel values, of the resized
// image's channels from their means, without padding. It is 0 for an image with no detail except a
// small overlay, such as a covered lens with a timestamp.
// Throws std::invalid_argument if check(frame, box, recipe) does.
float preprocess(const Frame& frame, const Box& box, const Recipe& recipe, void* out,
                 int threads = 0);

}  // namespace cpu
}  // namespace lcsdk
