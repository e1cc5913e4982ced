// Argument validation, which every launcher runs before a kernel accesses memory.
#include <cmath>
#include <iterator>
#include <stdexcept>
#include <string>

#include "common/scores.h"
#include "lcsdk/decide.h"
#include "lcsdk/preprocess.h"

namespace lcsdk {
namespace {

constexpr std::string_view score_names[] = {"exp",   "cubic", "softmax", "gen",    "max",
                                            "scale", "fdbd",  "blend",   "nearest"};
constexpr int64_t max_column_count = 1 << 30;

[[noreturn]] void throw_invalid_argument(const std::string& message) {
  throw std::invalid_argument(message);
}

std::string format_size(int64_t a, int64_t b) {
  return std::to_string(a) + " x " + std::to_string(b);
}

void check_matrix(const Matrix& matrix, const char* name) {
  if (matrix.dtype == DType::uint8) {
    throw_invalid_argument(std::string(name) + " must be float16, float32 or float64, not uint8");
  }
  if (matrix.row_count < 0 || matrix.column_count < 1 || matrix.column_count > max_column_count) {
    throw_invalid_argument(std::string(name) + " must have from 1 to 2^30 columns; got " +
                           format_size(matrix.row_count, matrix.column_count));
  }
}

void check_features(const Matrix& logits, const Matrix& features, const Rule& rule) {
  const auto format_score = [&] {
    return "the score '" + std::string(score_names[int(rule.score)]) + "'";
  };
  const Statistics& statistics = rule.statistics;
  if (features.column_count == 0 || statistics.feature_count == 0) {
    throw_invalid_argument(format_score() +
                           " needs the last layer's input (features) and statistics");
  }
  check_matrix(features, "features");
  if (features.row_count != logits.row_count || features.column_count != statistics.feature_count) {
    throw_invalid_argument("features must be " +
                           format_size(logits.row_count, statistics.feature_count) + "; got " +
                           format_size(features.row_count, features.column_count));
  }
  if (logits.column_count != statistics.class_count) {
    throw_invalid_argument("the statistics are for " + std::to_string(statistics.class_count) +
                           " classes, and the logits have " + std::to_string(logits.column_count));
  }
  const bool has_scale = statistics.bias,
             has_fdbd = statistics.inverse_distances && statistics.feature_mean;
  const bool is_complete = rule.score == Score::scale  ? has_scale
                           : rule.score == Score::fdbd ? has_fdbd
                           : rule.score == Score::blend
                               ? has_scale && has_fdbd
                               : statistics.neighbours && statistics.neighbour_count > 0;
  if (!is_complete)
    throw_invalid_argument("these statistics were not fitted for " + format_score());
}

void check_chroma(const Frame& frame) {
  const std::string size = format_size(frame.width, frame.height);
  if (get_channel_count(frame.pixels) == 2) {
    if (frame.width % 2)
      throw_invalid_argument("a yuyv or uyvy frame needs an even width; got " + size);
    return;
  }
  if (frame.chroma && (frame.width % 2 || frame.height % 2)) {
    throw_invalid_argument(
        "an nv12 or i420 frame in one buffer needs an even width and height; got " + size);
  }
  if (!frame.u.data && frame.chroma && frame.pixels == Pixels::nv12) return;
  if (!frame.u.data || !frame.v.data || frame.u.pixel_stride != frame.v.pixel_stride ||
      frame.chroma_shift_x > 1 || frame.chroma_shift_y > 1) {
    throw_invalid_argument(
        "a YUV frame needs planes u and v with equal pixel_stride, and chroma shifts of 0 or 1");
  }
}

bool is_in_range(int value, int max_value) { return value >= 1 && value <= max_value; }

}  // namespace

Score parse_score(std::string_view name) {
  for (size_t i = 0; i < std::size(score_names); ++i) {
    if (name == score_names[i]) return Score(i);
  }
  std::string choices;
  for (const std::string_view choice : score_names) choices += ", " + std::string(choice);
  throw_invalid_argument("there is no score '" + std::string(name) + "'; choose from " +
                         choices.substr(2));
}

void check(const Matrix& logits, const Matrix& features, const Rule& rule) {
  check_matrix(logits, "logits");
  if (std::isnan(rule.threshold)) throw_invalid_argument("threshold must be a number; got NaN");
  if (needs_features(rule.score)) check_features(logits, features, rule);
}

Frame Frame::packed(const uint8_t* data, Pixels pixels, int width, int height, int64_t pitch) {
  const int64_t channel_count = get_channel_count(pixels);
  if (pitch == 0) pitch = width * channel_count;
  Frame frame{data, pixels, width, height, pitch, channel_count};
  if (pixels == Pixels::nv12 || pixels == Pixels::i420) frame.chroma = data + pitch * height;
  if (pixels == Pixels::i420) {
    frame.u = {frame.chroma, pitch / 2, 1};
    frame.v = {frame.chroma + pitch / 2 * (height / 2), pitch / 2, 1};
  }
  return frame;
}

Frame Frame::planar(const Plane& y, const Plane& u, const Plane& v, int width, int height) {
  return {y.data, Pixels::i420, width, height, y.row_stride, y.pixel_stride, 1, nullptr, u, v};
}

void check(const Frame& frame, const Box& box, const Recipe& recipe) {
  if (!frame.data || !is_in_range(frame.width, max_frame_dimension) ||
      !is_in_range(frame.height, max_frame_dimension)) {
    throw_invalid_argument(
        "a frame's data must be non-null, and its width and height must be from 1 to " +
        std::to_string(max_frame_dimension) + " pixels; got " +
        format_size(frame.width, frame.height));
  }
  if (is_yuv(frame.pixels)) check_chroma(frame);
  if (box.left < 0 || box.top < 0 || !is_in_range(box.width, frame.width - box.left) ||
      !is_in_range(box.height, frame.height - box.top)) {
    throw_invalid_argument("a box must hold at least one pixel and lie inside its frame of " +
                           format_size(frame.width, frame.height) + "; got left=" +
                           std::to_string(box.left) + ", top=" + std::to_string(box.top) +
                           " and a size of " + format_size(box.width, box.height));
  }
  if (!is_in_range(recipe.width, max_input_dimension) ||
      !is_in_range(recipe.height, max_input_dimension)) {
    throw_invalid_argument("a recipe's width and height must be from 1 to " +
                           std::to_string(max_input_dimension) + " pixels; got " +
                           format_size(recipe.width, recipe.height));
  }
  if (!(recipe.crop_fraction >= 0.01 && recipe.crop_fraction <= 1)) {
    throw_invalid_argument("crop_fraction must be from 0.01 to 1; got " +
                           std::to_string(recipe.crop_fraction));
  }
  if (recipe.dtype == DType::float64) {
    throw_invalid_argument("a recipe's dtype must be uint8, float16 or float32; got float64");
  }
}

}  // namespace lcsdk
