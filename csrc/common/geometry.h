// Resize geometry and filter taps, shared by the CPU and CUDA kernels.
#pragma once

#include <math.h>

#include <cstdint>

#include "common/portable.h"
#include "lcsdk/preprocess.h"

namespace lcsdk {

// One axis of a resize. Coordinates are relative to the box.
struct Axis {
  int source_size;  // the box's length
  double step;      // source pixels for each resized pixel
  int64_t offset;   // output pixel i is resized pixel i + offset
  int begin, end;   // the output pixels that hold image data; the rest is padding
};

struct Geometry {
  Axis x, y;
};

// A crop rounds half to even, as torchvision's does; odd padding puts its extra pixel last.
LCSDK_INLINE Axis compute_centered_axis(int source_size, int64_t resized_size, int output) {
  const int64_t offset = resized_size >= output ? int64_t(rint(double(resized_size - output) / 2))
                                                : (resized_size - output) / 2;
  return {source_size, double(source_size) / double(resized_size), offset,
          int(select_max<int64_t>(0, -offset)),
          int(select_min<int64_t>(output, resized_size - offset))};
}

LCSDK_INLINE Geometry compute_geometry(const Box& box, const Recipe& recipe) {
  int64_t width = recipe.width, height = recipe.height;
  if (recipe.fit == Fit::crop) {
    // The margin keeps a fraction such as 224 / 232 from landing just below 232.
    width = int64_t(recipe.width / recipe.crop_fraction + 1e-6);
    height = int64_t(recipe.height / recipe.crop_fraction + 1e-6);
  }
  const bool is_wider = box.width * height > box.height * width;
  if (recipe.fit == Fit::crop) {
    if (is_wider) width = height * box.width / box.height;
    if (!is_wider) height = width * box.height / box.width;
  } else if (recipe.fit == Fit::pad) {
    if (is_wider) height = select_max<int64_t>(1, (width * box.height + box.width / 2) / box.width);
    if (!is_wider)
      width = select_max<int64_t>(1, (height * box.width + box.height / 2) / box.height);
  }
  return {compute_centered_axis(box.width, width, recipe.width),
          compute_centered_axis(box.height, height, recipe.height)};
}

// The source pixels under one output pixel's filter. Divide the weights by their sum.
struct Taps {
  int first, count;
  float center, slope;  // `center` is relative to `first`

  LCSDK_INLINE float get_weight(int tap) const {
    return select_max(0.0f, 1 - fabsf(float(tap) - center) * slope);
  }

  // Keys' cubic with a = -0.5, for Filter::bicubic.
  LCSDK_INLINE float get_cubic_weight(int tap) const {
    const float x = select_min(fabsf(float(tap) - center) * slope, 2.0f);
    return x < 1 ? (1.5f * x - 2.5f) * x * x + 1 : ((2.5f - 0.5f * x) * x - 4) * x + 2;
  }
};

// Returns the filter's half width in source pixels.
LCSDK_INLINE double get_filter_radius(const Axis& axis, Filter filter) {
  if (filter == Filter::bicubic) return 2 * select_max(axis.step, 1.0);
  return filter == Filter::antialias ? select_max(axis.step, 1.0) : 1.0;
}

LCSDK_INLINE Taps compute_taps(const Axis& axis, Filter filter, int output) {
  const double center = (double(output + axis.offset) + 0.5) * axis.step;
  if (filter == Filter::nearest) return {select_min(int(center), axis.source_size - 1), 1, 0, 0};
  const double radius = get_filter_radius(axis, filter);
  const int first = select_max(0, int(center - radius + 0.5));
  const int end = select_min(axis.source_size, int(center + radius + 0.5));
  return {first, end - first, float(center - 0.5 - first),
          float((filter == Filter::bicubic ? 2 : 1) / radius)};
}

}  // namespace lcsdk
