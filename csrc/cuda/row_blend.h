// The vertical pass of the CUDA resize: a block blends a segment of source rows into shared memory.
#pragma once

#include <cstdint>

#include "common/geometry.h"
#include "common/yuv.h"
#include "cuda/thread_group.h"

namespace lcsdk::cuda {

// One float per source byte: 4 per pixel at most, or up to 4 planes.
constexpr int words_per_thread = 4, segment_size = 4 * words_per_thread * block_size;
constexpr int segment_plane_size = segment_size / 4;
// A multiple of 4, so that all segments of a row are aligned alike, with a word spare for that.
constexpr int segment_pixels = segment_plane_size - 4;
constexpr int load_group_size = 5;  // half the filter taps from 1080p to 224 or 256 rows
// An integer-to-float conversion is 8 times slower than a multiplication. A byte's bits, read as
// a subnormal float, are its value times 2^-149, which these two exact factors undo.
constexpr float weight_scale = 0x1p100f, sum_scale = 0x1p49f;

struct alignas(16) RowSegment {
  float values[segment_size];
};

enum class ReadMode { interleaved_words, planar_words, pixels };

// Pixel x of a segment has its red at x * step + channel.red.
struct SegmentFormat {
  ReadMode mode;
  int step, pixel_bytes, misalignment;
  Color<int> channel;
};

// Columns `left` to `right` are read as aligned words if those lie inside the frame's rows.
LCSDK_KERNEL_INLINE SegmentFormat choose_segment_format(const Frame& frame, int left, int right) {
  const SegmentFormat by_pixel{ReadMode::pixels, 3, 0, 0, {0, 1, 2}};
  const bool is_gray = frame.pixels == Pixels::gray;
  const bool is_planar = !is_gray && frame.channel_stride != 1;
  const int pixel_bytes = is_gray || is_planar ? 1 : 3;
  if (is_yuv(frame.pixels) || frame.row_stride % 4 || (is_planar && frame.channel_stride % 4) ||
      frame.pixel_stride < pixel_bytes || frame.pixel_stride > (is_planar ? 1 : 4)) {
    return by_pixel;
  }
  const int step = int(frame.pixel_stride);
  const auto get_misalignment = [&](int offset) {
    return int((reinterpret_cast<uintptr_t>(frame.data) + unsigned(offset)) % 4);
  };
  const int misalignment = get_misalignment(left * step);
  const int overhang = -get_misalignment((right - 1) * step + pixel_bytes) & 3;
  if (misalignment > left * step || overhang > (frame.width - right) * step) return by_pixel;
  const auto get_offset = [&](int c) {
    return misalignment + c * (is_planar ? segment_plane_size : 1);
  };
  const Color<int> channel = get_channel_offsets(frame.pixels);
  return {is_planar ? ReadMode::planar_words : ReadMode::interleaved_words,
          step,
          pixel_bytes,
          misalignment,
          {get_offset(channel.red), get_offset(channel.green), get_offset(channel.blue)}};
}

// Blends the rows' bytes regardless of their channel. Each warp takes one run of words.
// `rows` and `left` are in frame coordinates, and `width` is at most segment_pixels.
LCSDK_KERNEL_INLINE void blend_words(const Frame& frame, const SegmentFormat& format, Taps rows,
                                     int left, int width, RowSegment& segment) {
  constexpr int word_step = 4 * warp_size;
  const unsigned destination =
      threadIdx.x / warp_size * words_per_thread * word_step + threadIdx.x % warp_size * 4;
  const int plane =
      format.mode == ReadMode::planar_words ? int(destination / segment_plane_size) : 0;
  const int offset = int(destination) - plane * segment_plane_size - format.misalignment;
  const int remaining_bytes = (width - 1) * format.step + format.pixel_bytes - offset;
  if (remaining_bytes <= 0 || plane == 3) return;
  const int64_t stride = frame.row_stride;
  const uint8_t* row = frame.data + (rows.first * stride + plane * frame.channel_stride +
                                     (left * format.step + offset));
  float sums[words_per_thread][4] = {};
  uint32_t words[load_group_size][words_per_thread] = {};
  // Loads are issued in groups, so that their latencies overlap.
#pragma unroll 1
  for (int first = 0; first < rows.count; first += load_group_size) {
#pragma unroll
    for (int i = 0; i < load_group_size; ++i) {
      if (first + i >= rows.count) break;
      if (first + i > 0) row += stride;
#pragma unroll
      for (int w = 0; w < words_per_thread; ++w) {
        if (w * word_step >= remaining_bytes) continue;
        words[i][w] = *reinterpret_cast<const uint32_t*>(row + w * word_step);
      }
    }
#pragma unroll
    for (int i = 0; i < load_group_size; ++i) {
      if (first + i >= rows.count) break;
      const float weight = rows.get_weight(first + i) * weight_scale;
#pragma unroll
      for (int w = 0; w < words_per_thread; ++w) {
#pragma unroll
        for (int b = 0; b < 4; ++b) {
          const float value = bit_cast<float>(__byte_perm(words[i][w], 0, 0x4440 + b));
          sums[w][b] = fmaf(value, weight, sums[w][b]);
        }
      }
    }
  }
#pragma unroll
  for (int w = 0; w < words_per_thread; ++w) {
#pragma unroll
    for (int b = 0; b < 4; ++b) {
      segment.values[destination + w * word_step + b] = sums[w][b] * sum_scale;
    }
  }
}

LCSDK_KERNEL_INLINE void add_weighted(Color<float>& sum, const Color<float>& color, float weight) {
  sum = {fmaf(color.red, weight, sum.red), fmaf(color.green, weight, sum.green),
         fmaf(color.blue, weight, sum.blue)};
}

// read_pixel(x, y) returns a Color<int> from 0 to 255.
template <class ReadPixel>
LCSDK_KERNEL_INLINE void blend_colors(Taps rows, int left, int width, RowSegment& segment,
                                      ReadPixel read_pixel) {
#pragma unroll 1
  for (int x = int(threadIdx.x); x < width; x += block_size) {
    Color<float> sum{};
#pragma unroll 3
    for (int t = 0; t < rows.count; ++t) {
      const Color<int> color = read_pixel(left + x, rows.first + t);
      add_weighted(sum, bit_cast<Color<float>>(color), rows.get_weight(t) * weight_scale);
    }
    segment.values[3 * x] = sum.red * sum_scale;
    segment.values[3 * x + 1] = sum.green * sum_scale;
    segment.values[3 * x + 2] = sum.blue * sum_scale;
  }
}

struct ScalarLanes {
  using Unsigned = unsigned;
  using Signed = int;

  static LCSDK_INLINE unsigned broadcast(float value) { return unsigned(value); }
  // `a` is a sample times 256, and that factor cancels at compile time.
  static LCSDK_INLINE unsigned multiply_high(unsigned a, unsigned b) { return (a >> 8) * b >> 8; }
};

// As blend_words, for any pixel format and strides.
LCSDK_KERNEL_INLINE void blend_pixels(const Frame& frame, Taps rows, int left, int width,
                                      RowSegment& segment) {
  if (is_yuv(frame.pixels)) {
    const YuvPlanes planes = get_yuv_planes(frame);
    const YuvFormula<ScalarLanes> formula(get_yuv_coefficients(frame));
    return blend_colors(rows, left, width, segment, [&](int x, int y) {
      const int chroma_x = x >> planes.shift_x, chroma_y = y >> planes.shift_y;
      const Color<int> color =
          formula.convert_samples(*get_sample_address(planes.y, x, y) << 8,
                                  *get_sample_address(planes.u, chroma_x, chroma_y) << 8,
                                  *get_sample_address(planes.v, chroma_x, chroma_y) << 8);
      return Color<int>{clip_to_uint8(color.red), clip_to_uint8(color.green),
                        clip_to_uint8(color.blue)};
    });
  }
  const Plane plane{frame.data, frame.row_stride, frame.pixel_stride};
  const Color<int> channel = get_channel_offsets(frame.pixels);
  const int64_t channel_stride = frame.channel_stride;
  blend_colors(rows, left, width, segment, [&](int x, int y) {
    const uint8_t* pixel = get_sample_address(plane, x, y);
    return Color<int>{pixel[channel.red * channel_stride], pixel[channel.green * channel_stride],
                      pixel[channel.blue * channel_stride]};
  });
}

}  // namespace lcsdk::cuda
