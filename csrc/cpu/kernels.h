// The interface between the launchers and the kernels, which are compiled once per instruction set.
// Kernels allocate nothing and use no library templates: see common/portable.h.
#pragma once

#include <cstdint>

#include "common/color.h"
#include "common/contrast.h"
#include "common/geometry.h"
#include "cpu/layers.h"
#include "lcsdk/decide.h"
#include "lcsdk/preprocess.h"

namespace lcsdk::cpu {

// Rows of at most this many logits are vectorized across rows.
constexpr int max_narrow_column_count = 64;

struct DecideJob {
  Matrix logits, features;  // features has no columns when the score needs none
  Rule rule;
  Decisions out;
  const float* contrast;
  bool in_double;
  bool logits_in_place, features_in_place;  // otherwise they are copied, a tile at a time
  int tile_rows;
};

// One axis's filters. Output pixel i reads count[i] source pixels from first[i] on.
struct Filters {
  const int* first;
  const int* count;
  const float* weights;  // `stride` for each output pixel
  int stride;
};

// Source rows as the resampler reads them: in the frame itself, or copied into planes.
struct RowFormat {
  bool in_place;
  int left, width;     // the frame's columns that are needed
  int bytes;           // of one row; at least one vector
  int step;            // bytes from one pixel to the next
  Color<int> channel;  // bytes from the row's start to its first pixel's channels
};

struct PreprocessJob {
  Frame frame;
  Recipe recipe;
  Geometry geometry;
  RowFormat format;
  Filters columns, rows;  // columns are relative to format.left, and rows to the frame
  void* out;
};

// One thread's memory. A band is as many output rows as a vector has floats.
struct BandScratch {
  uint8_t* source;   // a band's source rows, unless they are read in place
  float* by_row;     // a band of `pitch` floats a row
  float* by_column;  // the same band, a vector for each column
  float* resized;    // the finished band, a vector for each element of a row
  int64_t pitch;
};

// One thread's sums for the contrast measure.
struct ContrastSums {
  Moments moments;
  uint32_t cells[max_cell_count];
};

struct Kernels {
  const char* name;
  int lane_count;
  void (*decide)(const DecideJob& job, int64_t begin, int64_t end, void* tile);
  // For scores that need no features, with at most max_narrow_column_count classes.
  void (*decide_narrow)(const DecideJob& job, int64_t begin, int64_t end);
  // Writes the band that starts at output row `top`, and adds it to `sums`.
  void (*preprocess)(const PreprocessJob& job, int top, const BandScratch& scratch,
                     ContrastSums& sums);
  // Sums the weights' rows from `begin` to `end`, each times its input.
  void (*accumulate_dense)(const DenseLayer& layer, const float* input, int begin, int end,
                           float* sums);
  void (*apply_lrn)(const LrnParameters& lrn, const float* input, int64_t pixel_count,
                    float* output);
};

const Kernels& get_kernels();

#ifdef LCSDK_VARIANT
namespace LCSDK_VARIANT {
void decide_rows(const DecideJob& job, int64_t begin, int64_t end, void* tile);
void decide_narrow_rows(const DecideJob& job, int64_t begin, int64_t end);
void preprocess_band(const PreprocessJob& job, int top, const BandScratch& scratch,
                     ContrastSums& sums);
void accumulate_dense_rows(const DenseLayer& layer, const float* input, int begin, int end,
                           float* sums);
void normalize_pixels(const LrnParameters& lrn, const float* input, int64_t pixel_count,
                      float* output);
}  // namespace LCSDK_VARIANT
#endif

}  // namespace lcsdk::cpu
