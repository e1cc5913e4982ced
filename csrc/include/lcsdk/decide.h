// The decision: argmax, score and known/unknown for each row of logits.
#pragma once

#include <cstdint>
#include <string_view>

#include "lcsdk/dtype.h"
#include "lcsdk/preprocess.h"

namespace lcsdk {

// Higher always means more known. Those from `scale` on need features and statistics.
enum class Score { exp, cubic, softmax, gen, max, scale, fdbd, blend, nearest };

// Returns the score called `name`. Throws std::invalid_argument, listing the names, if unknown.
Score parse_score(std::string_view name);

// A view of floating-point rows. Strides are in bytes and may be negative.
struct Matrix {
  const void* data = nullptr;
  DType dtype = DType::float32;
  int64_t row_count = 0, column_count = 0;
  int64_t row_stride = 0, column_stride = 0;

  // Returns a view of a contiguous row-major array.
  static Matrix dense(const void* data, DType dtype, int64_t row_count, int64_t column_count) {
    return {data,
            dtype,
            row_count,
            column_count,
            column_count * get_element_size(dtype),
            get_element_size(dtype)};
  }
};

// Maps a score to (score - mean) / deviation.
struct Standardizer {
  double mean = 0, deviation = 1;
};

// Parameters of the feature scores, from the last layer a = W f + b and from known images. The
// arrays are dense, and in the memory of the device that runs `decide`.
struct Statistics {
  int64_t class_count = 0, feature_count = 0, neighbour_count = 0;
  const float* bias = nullptr;               // b; for scale and blend
  const float* inverse_distances = nullptr;  // 1 / |W_i - W_j|, or 0 if equal; for fdbd and blend
  const float* feature_mean = nullptr;       // for fdbd and blend
  const float* neighbours = nullptr;         // known images' L2-normalized features; for nearest
  Standardizer scale, fdbd;                  // the parts of blend
  Standardizer exp, cosine;                  // the parts of nearest
};

struct Rule {
  Score score = Score::exp;
  double threshold = 0;
  // If true, a logit of -inf excludes its class. If false, it is an overflow and the score is NaN.
  bool masking = true;
  Statistics statistics;
  // A row whose image has less contrast is blank, and not known. Applies if `contrast` is given.
  float min_contrast = default_min_contrast;
  // The class of the empty scene, or -1. A row of this class that reaches the threshold is the
  // background: neither known nor blank.
  int64_t background_index = -1;
};

// One element for each row. Ties go to the lowest index. A row with NaN or +inf, or with every
// class masked, gets a NaN score and is not known.
struct Decisions {
  int64_t* index = nullptr;
  double* score = nullptr;
  bool* known = nullptr;
  bool* blank = nullptr;  // optional
};

// Throws std::invalid_argument if a matrix is uint8 or has no columns, the threshold is NaN, or the
// features or statistics do not match the score and logits. Every launcher calls it.
void check(const Matrix& logits, const Matrix& features, const Rule& rule);

namespace cpu {

// Computes the argmax, score and known flag of each row.
//   logits    one row per image, one column per class
//   rule      the score, and the threshold that a known row reaches
//   out       receives logits.row_count elements per array
//   features  the last layer's input, one row per image; required by the feature scores
//   threads   the maximum thread count; 0 means the available cores
//   contrast  optional: the return value of `preprocess` for each row, for the blank check
// Throws std::invalid_argument if check(logits, features, rule) does.
void decide(const Matrix& logits, const Rule& rule, const Decisions& out,
            const Matrix& features = {}, int threads = 0, const float* contrast = nullptr);

}  // namespace cpu
}  // namespace lcsdk
