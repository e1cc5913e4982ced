// The contrast measure behind the blank check, for the CPU and CUDA kernels.
//
// Contrast is the standard deviation of the resized image, or 0 if the image has no scene detail.
// Detail is the second difference of luma on a coarse grid: cell means average out sensor noise,
// and a light leak is too smooth to register. A camera's text overlay does register, but only in a
// few rows, so a scene needs detail in many rows.
#pragma once

#include <math.h>

#include "common/geometry.h"

namespace lcsdk {

constexpr int max_grid_size = 32, max_cell_count = max_grid_size * max_grid_size;
constexpr int min_grid_size = 8;  // a smaller image cannot separate an overlay from a scene
// In 8-bit pixel values: above sensor noise with a standard deviation of 8 in a 640 x 480 frame.
constexpr float min_row_detail = 1.2f;
// An overlay may cover this fraction of the rows, and the filters widen it by this many rows.
constexpr float overlay_row_fraction = 0.2f, overlay_halo_rows = 3.2f;
constexpr int luma_scale = 8;

// Returns luma times luma_scale. It is an integer, so the order of summation changes nothing.
template <class V>
LCSDK_INLINE V get_scaled_luma(const V* channels, Order order) {
  if (order == Order::gray) return channels[0] * luma_scale;
  const V first = channels[0], last = channels[2];  // a variable index would not stay in registers
  return first + 5 * channels[1] + last + (order == Order::rgb ? first : last);
}

// Divides one axis of the resized image, without its padding, into cells.
struct GridAxis {
  int begin, pixel_count, cell_count;

  LCSDK_INLINE explicit GridAxis(const Axis& axis)
      : begin(axis.begin),
        pixel_count(axis.end - axis.begin),
        cell_count(select_min(pixel_count, int(max_grid_size))) {}

  LCSDK_INLINE int get_cell(int pixel) const { return (pixel - begin) * cell_count / pixel_count; }

  LCSDK_INLINE int get_first_pixel(int cell) const {
    return begin + (cell * pixel_count + cell_count - 1) / cell_count;
  }

  LCSDK_INLINE int get_cell_size(int cell) const {
    return get_first_pixel(cell + 1) - get_first_pixel(cell);
  }
};

// Overlays are usually at the top or bottom and subjects in the middle, whose rows count double.
// The first and last rows have no second difference.
LCSDK_INLINE int get_row_weight(int row, int row_count) {
  if (row < 1 || row >= row_count - 1) return 0;
  return 4 * row + 2 >= row_count && 4 * row + 2 <= 3 * row_count ? 2 : 1;
}

// Returns the row's weight, signed so that the sum over all rows is >= 0 for a scene. `means` has
// `row_stride` cells per row. The outer columns are skipped: vertical overlays lie there.
LCSDK_INLINE float get_row_vote(const float* means, int row_stride, int row, const GridAxis& x,
                                const GridAxis& y) {
  const int weight = get_row_weight(row, y.cell_count), margin = x.cell_count / 8;
  if (weight == 0 || select_min(x.cell_count, y.cell_count) < min_grid_size) return 0;
  float detail = 0;
  for (int column = margin; column < x.cell_count - margin; ++column) {
    const float* cell = means + row * row_stride + column;
    detail += select_max(fabsf(cell[-1] + cell[1] - 2 * cell[0]),
                         fabsf(cell[-row_stride] + cell[row_stride] - 2 * cell[0]));
  }
  // A smooth leak's second difference grows with the cell area.
  const float cell_area =
      select_min(float(max_cell_count) / float(x.cell_count * y.cell_count), 4.0f);
  const bool is_detailed = detail >= min_row_detail * cell_area * float(x.cell_count - 2 * margin);
  // 1e-4 breaks an exact tie alike on both devices, which sum in different orders.
  const float min_fraction = overlay_row_fraction + overlay_halo_rows / float(y.cell_count) - 1e-4f;
  return float(weight) * (float(is_detailed) - min_fraction);
}

// Sums of pixel values per channel, and of their squares over all channels.
struct Moments {
  double sum[3], squares;
};

LCSDK_INLINE float compute_contrast(const Moments& moments, float vote_sum, const GridAxis& x,
                                    const GridAxis& y, int channel_count) {
  if (vote_sum < 0) return 0;
  const double pixel_count = double(x.pixel_count) * y.pixel_count;
  double squared_error = moments.squares;
  for (int c = 0; c < 3; ++c) squared_error -= moments.sum[c] * moments.sum[c] / pixel_count;
  return float(sqrt(select_max(squared_error, 0.0) / (pixel_count * channel_count)));
}

}  // namespace lcsdk
